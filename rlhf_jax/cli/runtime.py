"""This process's settings, and its place among those of a cluster's job."""

import atexit
import gc
import os
import signal

import jax

from rlhf_jax.base.errors import InputError


def prepare_process() -> None:
    """Call this before JAX starts a backend."""
    gc.set_threshold(100_000)  # tracing makes millions of objects, and at Python's default spends a sixth on sweeping
    atexit.register(gc.freeze)  # or it sweeps them all once more on the way out
    # By default JAX takes three quarters of a card at once, which leaves a second process nothing.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Files are written atomically, so ending at once is the cleanest stop. A container's first process must ask.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))


def take_place_in_job() -> tuple[int, int]:
    """This process's number, and how many there are. They share only files, so none listens or waits for another."""
    slurm = [os.environ.get(f"SLURM_{name}") for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_NODES")]
    if all(slurm):
        index, count, on_node, nodes = (int(text or 0) for text in slurm)
        if count > nodes and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
            cards = visible.split(",")  # which the tasks of a node divide among themselves
            os.environ["CUDA_VISIBLE_DEVICES"] = cards[on_node % len(cards)]
        return index, count
    if jax.process_count() > 1:  # a TPU pod's hosts know their places
        return jax.process_index(), jax.process_count()
    raise InputError("No srun step or TPU pod was detected. Give each process --shard I/N instead.")
