"""`jit(vmap(...))` of a generic optimiser, optimistix's BFGS, on autodiff losses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optimistix


def pair_loss(theta, differences):
    return jnp.mean(jax.nn.softplus(-differences @ theta))


def ranking_loss(theta, features):
    rewards = features @ theta
    return jnp.mean(jax.lax.cumlogsumexp(rewards, axis=1, reverse=True) - rewards)


def solve(loss, data, start):
    return optimistix.minimise(loss, optimistix.BFGS(rtol=1e-4, atol=1e-4), start, data, throw=False).value


def fit(features):
    return solve(pair_loss, features[:, 0] - features[:, 1], jnp.zeros(features.shape[2]))


def fit_prefixes(features, sizes):
    _, K, d = features.shape
    winner, loser = np.triu_indices(K, 1)
    theta, estimates = jnp.zeros(d), []
    for size in sizes:
        row = []
        if K > 2:
            row.append(theta := solve(ranking_loss, features[:size], theta))
        row.append(theta := solve(pair_loss, features[:size, winner] - features[:size, loser], theta))
        estimates.append(jnp.stack(row))
    return jnp.stack(estimates)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def sweep(seed, reps, sizes, K, d):
    def replication(key):
        theta_key, feature_key, noise_key = jax.random.split(key, 3)
        theta = jax.random.normal(theta_key, (d,))
        theta = theta / jnp.linalg.norm(theta)
        features = jax.random.normal(feature_key, (sizes[-1], K, d))
        order = jnp.argsort(-(features @ theta + jax.random.gumbel(noise_key, features.shape[:2])), axis=1)
        ranked = jnp.take_along_axis(features, order[..., None], axis=1)
        return jnp.sum((fit_prefixes(ranked, sizes) - theta) ** 2, axis=-1)

    return jax.vmap(replication)(jax.random.split(jax.random.key(seed), reps))
