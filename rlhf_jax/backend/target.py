"""The kind of device that the code being traced is meant for. No other module asks JAX about the platform."""

import contextlib
import dataclasses
from typing import Literal

import jax
from jax.interpreters import mlir

Platform = Literal["cpu", "gpu", "tpu"]

_PLATFORMS: dict[str, Platform] = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu", "rocm": "gpu"}
_OLDEST_MOSAIC_CARD = 9.0  # Hopper's compute capability

# Part of every `jit` cache key, so that a trace for one target is never reused for another.
_CHOSEN = jax.make_user_context()


@dataclasses.dataclass(frozen=True)
class Target:
    """What decides the form of a kernel.

    Attributes:
        platform: any accelerator that is no GPU counts as a TPU, whose forms are plain XLA.
        whole_batch: whether one device holds all lanes of a `vmap`. If XLA spreads them over several, a loop or a
            gather across lanes would collect them again.
        mosaic: whether the card can run Mosaic GPU kernels.
    """

    platform: Platform
    whole_batch: bool = True
    mosaic: bool = False


def _runs_mosaic(device: jax.Device) -> bool:
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= _OLDEST_MOSAIC_CARD


def target_of(device: jax.Device, whole_batch: bool = True) -> Target:
    platform = _PLATFORMS.get(device.platform, "tpu")
    return Target(platform, whole_batch, platform == "gpu" and whole_batch and _runs_mosaic(device))


def _holds_whole_batch(devices: int) -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.are_all_axes_manual or (mesh.empty and devices == 1)


def chosen_target() -> Target | None:
    """The target that `compiling_for` has set, if any."""
    return _CHOSEN.value


def target() -> Target:
    """The chosen target, or else JAX's default device. That is a guess, which `specialised` corrects."""
    if chosen := chosen_target():
        return chosen
    default = jax.config.values["jax_default_device"]
    device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    return target_of(device, _holds_whole_batch(device.client.local_device_count()))


def lowering_target(platform: str, module: mlir.ModuleContext) -> Target:
    """The target of a program that is being lowered, which is the first moment that JAX knows it."""
    whole_batch = _holds_whole_batch(getattr(module.axis_context, "num_devices", 1))
    # An exported program may run on any card.
    if platform == "cuda" and jax.default_backend() == "gpu" and not module.lowering_parameters.for_export:
        return target_of(jax.local_devices()[0], whole_batch)
    return Target(_PLATFORMS.get(platform, "tpu"), whole_batch)


def compiling_for(chosen: Target) -> contextlib.AbstractContextManager:
    """Within this context, and in this thread, kernels take the forms of `chosen` wherever they are lowered."""
    return _CHOSEN(chosen)


def on_cpu() -> bool:
    return target().platform == "cpu"
