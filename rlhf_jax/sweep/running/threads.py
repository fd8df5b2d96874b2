"""Work on several threads."""

import concurrent.futures
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax

from rlhf_jax.backend.retracing import generation, in_generation


def in_threads(
    work: Callable[[Any], Any], items: Iterable[Any], threads: int, stopping: threading.Event | None = None
) -> list[Any]:
    """`work` on each item, in the caller's JAX settings. After an error or Ctrl-C, `stopping` asks the rest to end."""
    x64, current = jax.config.values["jax_enable_x64"], generation()

    def as_the_caller(item: Any) -> Any:
        with jax.enable_x64(x64), in_generation(current):  # both are per thread
            return work(item)

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(as_the_caller, item) for item in items]
        try:
            for future in concurrent.futures.as_completed(futures):
                future.result()
        except BaseException:
            if stopping is not None:
                stopping.set()
            pool.shutdown(cancel_futures=True)
            raise
    return [future.result() for future in futures]
