"""Choosing the reader."""

from pathlib import Path

import pandas as pd

from rlhf_jax.base.errors import InputError
from rlhf_jax.real_data.comparisons import Comparisons
from rlhf_jax.real_data.readers import preflib, roles
from rlhf_jax.real_data.readers.arrays import read_arrays
from rlhf_jax.real_data.readers.formats import TableSource, format_suffix
from rlhf_jax.real_data.readers.options import ReadOptions
from rlhf_jax.real_data.readers.tables import table_comparisons


def read_comparisons(source: TableSource, options: ReadOptions, pool: bool = False) -> Comparisons:
    """A pool may hold sets that have no labels yet."""
    path = None if isinstance(source, pd.DataFrame) else Path(source)
    if path is not None and not path.exists():
        raise InputError(f"There is no file {path}.")
    if path is not None and format_suffix(path) in preflib.SUFFIXES:
        return preflib.read_preflib(path, options)
    if path is not None and path.suffix.lower() == ".npz":
        comparisons = read_arrays(path, options)
        return comparisons.with_unlisted_losing() if options.unlisted == "lost" else comparisons
    return table_comparisons(roles.open_table(source, options, roles.POOLS if pool else roles.LABELLED), pool)
