"""Single fits, from rankings in memory to theta."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import rlhf_jax as rj
from benchmarks.baselines import numba_loop, plain_vmap, scipy_loop
from benchmarks.timing import Comparison, agreement, in_turns


def our_fit(features):
    return rj.fit(rj.Rankings(features)).theta


def small_fits(rng):
    batch = np.stack([scipy_loop.draw(rng, 500, 2, 8)[1] for _ in range(256)])
    on_device, generic = jnp.asarray(batch), jax.jit(jax.vmap(plain_vmap.fit))
    peers = [
        ("SciPy loop", lambda: [scipy_loop.fit(one) for one in batch], 15),
        ("Numba loop", lambda: [numba_loop.fit(one) for one in batch], None),
        ("plain vmap", lambda: generic(on_device), None),
    ]
    ways = {"jit(vmap)": jax.vmap(our_fit), "jit(lax.map)": lambda x: jax.lax.map(our_fit, x)}
    calls = [functools.partial(jax.jit(batched), on_device) for batched in ways.values()]
    timings = in_turns(*calls, *(run for _, run, _ in peers))
    for way, call, (ours, compiling) in zip(ways, calls, timings, strict=False):
        for (peer, run, target), (theirs, _) in zip(peers, timings[len(ways) :], strict=True):
            difference = agreement(call(), run(), 2e-3)
            yield Comparison(f"Small fits under {way}", ours / 256, compiling, peer, theirs / 256, target, difference)


def one_fit(name, features, peers):
    on_device = jnp.asarray(features)
    ours, *theirs = in_turns(lambda: our_fit(on_device), *(functools.partial(fit, features) for _, fit, _ in peers))
    for (peer, fit, target), taken in zip(peers, theirs, strict=True):
        # Compared by the rewards that they give, which do not depend on how the features are scaled.
        difference = agreement((features[:, 0] - features[:, 1]) @ (our_fit(on_device) - fit(features)), 0, 0.05)
        yield Comparison(name, *ours, peer, taken.steady, target, difference)


def compare(scale):
    rng = np.random.default_rng(0)
    yield from small_fits(rng)
    middle, embeddings = scipy_loop.draw(rng, 2000, 4, 32)[1], scipy_loop.draw(rng, 20_000, 2, 384)[1]
    yield from one_fit("Middle fit", middle, [("SciPy loop", scipy_loop.fit, 4), ("Numba loop", numba_loop.fit, None)])
    yield from one_fit("Embedding fit, isotropic", embeddings, [("SciPy loop", scipy_loop.fit, 2)])
    mixing = np.linalg.qr(rng.normal(size=(384, 384)))[0] / np.sqrt(np.arange(1, 385))[:, None]
    yield from one_fit("Embedding fit, variances 1/j", embeddings @ mixing, [("SciPy loop", scipy_loop.fit, 2)])
