"""How often a 95% Wald set holds the truth, over a seeded grid of set-ups."""

import concurrent.futures
import functools
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import rlhf_jax as rj

PENALTIES = {"Plain": (0.0, False), "Ridge": (4.0, False), "Ball": (0.0, True), "Ridge and ball": (1.0, True)}
HEADER = ("Loss", "d", "K", "Clusters", *PENALTIES, "n = 1000, no ridge")
LOSSES = {"full": rj.PlackettLuce(), "split": rj.PairwiseSplit(), "debiased": rj.Debiased(0.1)}
SHAPES = [
    ("full", 20, 2, 30), ("full", 20, 9, 0), ("full", 20, 2, 0), ("full", 5, 4, 0), ("full", 5, 2, 10),
    ("full", 1, 2, 0), ("split", 20, 3, 0), ("split", 3, 9, 0), ("split", 2, 3, 30), ("split", 1, 4, 0),
    ("debiased", 5, 2, 0), ("debiased", 1, 2, 0),
]  # fmt: skip
NORMS, LARGEST = (0.5, 1.5, 4.0), 1000


def on_sphere(vectors):
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


def draw(key, loss, d, K, clusters, norm):
    """Items on the unit sphere. A cluster's rows share part of their features, and half of them their noise."""
    keys, groups = jax.random.split(key, 7), clusters or LARGEST
    theta, cluster = norm * on_sphere(jax.random.normal(keys[0], (d,))), jnp.arange(LARGEST) % groups
    features = jax.random.normal(keys[1], (LARGEST, K, d))
    noise = jax.random.gumbel(keys[2], (LARGEST, K))
    if clusters:
        features += 0.5 * jax.random.normal(keys[3], (clusters, K, d))[cluster]
        shared = jax.random.gumbel(keys[4], (clusters, K))[cluster]
        noise = jnp.where(jax.random.bernoulli(keys[5], 0.5, (LARGEST, 1)), shared, noise)
    features = on_sphere(features) if d > 1 else features / 2
    utilities = jnp.sum(features * theta, axis=-1) + noise
    if loss == "debiased":
        utilities *= jnp.where(jax.random.bernoulli(keys[6], 0.1, (LARGEST, 1)), -1, 1)
    ranked = jnp.take_along_axis(features, jnp.argsort(-utilities)[..., None], axis=1)
    return theta, ranked, cluster if clusters else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def covered(shape, reps, sizes, norm, ridge, bound):
    """The share for each size. A failed fit's set is unlimited, and so counts as covering."""

    def replicate(key):
        theta, features, cluster = draw(key, *shape, norm)

        def at(n):
            data = rj.Rankings(features, weight=1.0 * (jnp.arange(LARGEST) < n), cluster=cluster)
            fit = rj.fit(data, LOSSES[shape[0]], bound, ridge)
            region = rj.confidence_set(fit, data)
            return rj.contains(region, theta) | jnp.isinf(region.radius)

        return jax.lax.map(at, sizes)

    return jnp.mean(jax.lax.map(replicate, jax.random.split(jax.random.key(0), reps)), axis=0)


def grid(shape, reps):
    """The ball's radius is the truth's norm, which is the hardest case for it."""
    sizes, rows = np.array([2 * shape[1], 5 * shape[1], 10 * shape[1] + 50, LARGEST]), []
    for norm, (penalty, (ridge, has_ball)) in itertools.product(NORMS, PENALTIES.items()):
        shares = covered(shape, reps, sizes, norm, ridge, 1.0001 * norm if has_ball else None).tolist()
        rows += [(penalty, norm, n, share) for n, share in zip(sizes, shares, strict=True)]
    return pd.DataFrame(rows, columns=["penalty", "norm", "n", "covered"])


def large_sample(shape, reps):
    """The coverage at each norm, for the largest n and no ridge or ball."""
    return np.concatenate([covered(shape, reps, np.array([LARGEST]), norm, 0.0, None) for norm in NORMS])


def rows(scale):
    def row(shape):
        lowest = grid(shape, int(1000 * scale)).groupby("penalty", sort=False)["covered"].min()
        large = large_sample(shape, int(4000 * scale))
        return *shape[:3], shape[3] or "", *map("{:.3f}".format, lowest), f"{large.min():.3f} to {large.max():.3f}"

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(row, SHAPES))
