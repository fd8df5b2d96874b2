"""Lower bounds and plans over the every-n set, against cvxpy.

cvxpy is always given the set's level. One row gives us the same; the others include our fits and the level.
"""

import jax
import jax.numpy as jnp
import numpy as np

import rlhf_jax as rj
from benchmarks.baselines.cvxpy_anytime import Anytime
from benchmarks.timing import Comparison, agreement, in_turns

N, D, BOUND, S, A, SETS, THEIR_SETS = 300, 5, 3.0, 20, 6, 256, 16


def region_of(pairs):
    data = rj.Rankings(pairs)
    return rj.confidence_set(rj.fit(data, bound=BOUND), data, rj.Anytime())


def plan_of(pairs, features):
    return rj.pessimistic_policy(rj.Bandit(features, jnp.full(S, 1 / S)), region_of(pairs), features.mean((0, 1)))


def compare(scale):
    rng = np.random.default_rng(0)
    items, features = rng.normal(size=(SETS, N, 2, D)) / np.sqrt(D), rng.normal(size=(SETS, S, A, D)) / np.sqrt(D)
    order = np.argsort(-(items.sum(-1) * 2 / np.sqrt(D) + rng.gumbel(size=(SETS, N, 2))), axis=-1)
    pairs, directions = np.take_along_axis(items, order[..., None], axis=2), rng.normal(size=(SETS, D))
    regions, differences = jax.vmap(region_of)(pairs), pairs[:, :, 0] - pairs[:, :, 1]
    levels = np.logaddexp(0, -np.einsum("snd,sd->sn", differences, regions.center)).sum(1) + np.asarray(regions.level)
    peer, inputs = Anytime(N, D, BOUND, S, A), jax.device_put((regions, pairs, directions, features))

    def their_bounds():
        return [peer.lower_bound(differences[i], levels[i], directions[i], 1e-4) for i in range(THEIR_SETS)]

    def their_plans():
        return [
            peer.plan(differences[i], levels[i], features[i], features[i].mean((0, 1)), 1e-3) for i in range(THEIR_SETS)
        ]

    bounds = jax.jit(jax.vmap(lambda region, _, direction, __: rj.lower_bound(region, direction)))
    from_data = jax.jit(jax.vmap(lambda _, pairs, direction, __: rj.lower_bound(region_of(pairs), direction)))
    plans = jax.jit(jax.vmap(lambda _, pairs, __, features: plan_of(pairs, features).value))
    for name, ours, theirs, target, tolerance in (
        ("lower bound, given the set", bounds, their_bounds, 100, 2e-3),
        ("lower bound, from the data", from_data, their_bounds, None, 2e-3),
        ("plan, from the data", plans, their_plans, 20, 5e-3),
    ):
        (steady, compiling), taken = in_turns(lambda ours=ours: ours(*inputs), theirs)
        difference = agreement(ours(*inputs)[:THEIR_SETS], theirs(), tolerance)
        yield Comparison(
            f"Anytime {name}", steady / SETS, compiling, "cvxpy", taken.steady / THEIR_SETS, target, difference
        )
