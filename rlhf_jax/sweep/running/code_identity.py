"""Which code is built in, and a digest that identifies the built-in code without tracing it."""

import functools
import hashlib
import importlib.metadata
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from rlhf_jax.simulation.guard import name_of
from rlhf_jax.sweep.config.catalogue import METRICS, FunctionStage
from rlhf_jax.sweep.config.describing import describe, digest

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_PRESENTATION_PACKAGES = ("cli/", "output/", "sweep/reporting/")  # no trial depends on them
_NUMERICAL_LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "equinox", "optax")
# These change random samples or products. A sweep sets `jax_enable_x64` itself, from its `precision`.
_JAX_OPTIONS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_high_dynamic_range_gumbel",
    "jax_random_seed_offset",
    "jax_threefry_partitionable",
)


@functools.cache
def hash_package_source() -> str:
    """Cached, because an edit on disk does not change the modules that this process has imported."""
    paths = {path.relative_to(_PACKAGE_DIRECTORY).as_posix(): path for path in _PACKAGE_DIRECTORY.rglob("*.py")}
    return digest(
        {
            name: hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
            for name, path in paths.items()
            if not name.startswith(_PRESENTATION_PACKAGES)
        }
    )


@functools.cache
def _get_version(library: str) -> str:
    return importlib.metadata.version(library)


def get_versions(libraries: Iterable[str]) -> dict[str, str]:
    return {library: _get_version(library) for library in libraries}


def hash_runtime() -> str:
    """A digest of the package's source, the numerical libraries' versions and the JAX options that change results."""
    options = {name: str(jax.config.values.get(name)) for name in _JAX_OPTIONS}
    return digest([hash_package_source(), get_versions(_NUMERICAL_LIBRARIES), options])


def is_builtin(code: Any) -> bool:
    """Whether `hash_runtime` covers this class or function."""
    module_name = getattr(code, "__module__", None) or ""
    # `functools.wraps` copies `__module__` to a user's wrapper, so the module must hold this very object.
    if module_name.startswith("rlhf_jax.") and getattr(sys.modules.get(module_name), name_of(code), None) is code:
        return True
    is_adapter = isinstance(code, type) and issubclass(code, FunctionStage)  # its function is judged separately
    return is_adapter or any(code is metric.function for metric in METRICS.values())


def find_user_code(stages: Any) -> list[Any]:
    """The classes, functions and other objects in a tree of stages or metrics that are not built in."""
    objects: list[Any] = []
    describe(stages, objects.append)
    return [code for code in objects if not is_builtin(code)]
