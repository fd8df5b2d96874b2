import io

import numpy as np
import pandas as pd

import rlhf_jax as rj
from rlhf_jax.real_data.readers.dispatch import read_comparisons
from rlhf_jax.real_data.readers.options import ReadOptions


def long_table(features, ranks=None):
    n, K, d = features.shape
    table = pd.DataFrame({"set": np.repeat(np.arange(n), K), "item": np.tile(np.arange(K), n)})
    table["rank"] = table["item"] + 1 if ranks is None else np.ravel(ranks)
    return table.join(pd.DataFrame(features.reshape(-1, d), columns=[f"x{i}" for i in range(d)]))


def battles(text):
    return pd.DataFrame([row.split() for row in text.split(",")], columns=["model_a", "model_b", "winner"])


def csv(text):
    """A table from rows that are separated by spaces."""
    return pd.read_csv(io.StringIO(text.replace(" ", "\n")))


def read_table(table, **options):
    return read_comparisons(csv(table) if isinstance(table, str) else table, ReadOptions(**options))


def fit(table, **options):
    return rj.fit_table(csv(table) if isinstance(table, str) else table, folds=0, **options)
