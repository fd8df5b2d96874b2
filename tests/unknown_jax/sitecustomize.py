"""With this folder on PYTHONPATH, every process sees a JAX that has moved the request for single kernels."""

import importlib.metadata
import sys

sys.modules["jax.experimental.scheduling_groups"] = None

# A sweep's fingerprint reads the installed version, and recomputes the stored trials only if that has changed.
_get_version = importlib.metadata.version
importlib.metadata.version = lambda name: _get_version(name) + ("+unknown" if name == "jax" else "")
