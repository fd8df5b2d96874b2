"""Which lists to have labelled: D-optimal design on a fixed pool."""

import functools
from typing import Any, NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from rlhf_jax.backend.algebra.factorisations import Factor, cholesky
from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, add_diagonal, einsum, inner
from rlhf_jax.backend.algebra.reductions import gram
from rlhf_jax.backend.algebra.subspace import spectrum
from rlhf_jax.backend.loops import choose, iterate
from rlhf_jax.base.errors import InputError
from rlhf_jax.base.status import HasStatus, Status, first_status
from rlhf_jax.data.host_data import center_host_data
from rlhf_jax.data.ranking_table import masked, tabulate
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.solver.derivatives import without_derivative

Lists = Float[Array, "d K lists"]
PerList = Float[Array, " lists"]


class OptimalDesign(eqx.Module, HasStatus):
    """How to share labels among lists.

    Attributes:
        weights: `[lists]`, the shares, which sum to one.
        certificate: max_i tr(G^+ V_i). With nothing labelled yet it is at least the rank, and equals it exactly at the
            optimum.
        gap: how far log det G can still rise.
        rank: of the pool and the labelled lists together.
        status: a `Status` code.
    """

    weights: PerList
    certificate: Scalar
    gap: Scalar
    rank: Int[Array, ""]
    status: Int[Array, ""]


def pair_roots(lists: Rankings) -> Lists:
    """Columns whose outer products sum to V_i, the sum of x x' over the pairs of list i, times its weight."""
    table = tabulate(lists)
    sizes = table.sizes()
    centred = table.features - jnp.sum(table.features, axis=1, keepdims=True) / jnp.maximum(sizes, 1)
    return masked(centred, table.offered) * jnp.sqrt(table.weighted(sizes))


def information(roots: Lists, shares: ArrayLike) -> Matrix:
    return gram(roots, jnp.broadcast_to(jnp.asarray(shares, roots.dtype), roots.shape[1:]))


def leverages(roots: Lists, factor: Factor) -> PerList:
    """tr(G^-1 V_i) for each list, given G's Cholesky factor."""
    inverse = factor.solve(jnp.eye(len(roots), dtype=roots.dtype))
    return jnp.sum(einsum("ab,bkl->akl", inverse, roots) * roots, axis=(0, 1))


def _whitened(pool: Rankings, labelled: Rankings | None, budget: ArrayLike) -> tuple[Lists, Matrix, Int[Array, ""]]:
    """The pool, the information held per new label, and the rank, in coordinates where G is invertible."""
    chex.assert_rank(pool.features, 3)
    if pool.shape[0] == 0:
        raise InputError("The pool is empty: there is no list to choose.")
    roots = pair_roots(pool)
    held = (
        jnp.zeros((len(roots),) * 2, roots.dtype) if labelled is None else information(pair_roots(labelled), 1 / budget)
    )
    found = spectrum(held + information(roots, 1 / pool.shape[0]))
    held = einsum("ai,ab,bj->ij", found.whitening, held, found.whitening)
    nan_if_invalid = 0 * jnp.sum(found.values)
    return einsum("ai,akl->ikl", found.whitening, roots) + nan_if_invalid, add_diagonal(held, ~found.seen), found.rank


class _Ascent(NamedTuple):
    logits: PerList
    velocity: PerList
    log_det: Scalar
    leverage: PerList
    steps: Int[Array, ""]

    @property
    def gap(self) -> Scalar:
        return jnp.max(self.leverage) - inner(jax.nn.softmax(self.logits), self.leverage)


def _maximise(roots: Lists, held: Matrix, wanted_gap: Scalar, max_steps: int) -> _Ascent:
    """The multiplicative update, which always gains, with momentum that is dropped whenever it does not."""

    def at(logits: PerList, velocity: PerList, steps: Array) -> _Ascent:
        logits = jnp.maximum(jax.nn.log_softmax(logits), -30)  # a list that was dropped too early can return
        factor = cholesky(held + information(roots, jax.nn.softmax(logits)))
        return _Ascent(logits, velocity, jnp.sum(jnp.log(factor.pivots)), leverages(roots, factor), steps)

    def advance(state: _Ascent) -> _Ascent:
        ratio = state.leverage / inner(jax.nn.softmax(state.logits), state.leverage)
        velocity = 0.98 * state.velocity + jnp.log(jnp.maximum(ratio, 1e-6))
        moved = at(state.logits + velocity, velocity, state.steps + 1)
        gained = (moved.log_det >= state.log_det - 1e-2 * wanted_gap) | jnp.all(state.velocity == 0)
        return choose(gained, moved, state._replace(velocity=jnp.zeros_like(velocity), steps=moved.steps))

    zeros = jnp.zeros_like(roots[0, 0])
    return iterate(
        lambda state: (state.gap > wanted_gap) & (state.steps < max_steps), advance, at(zeros, zeros, jnp.int32(0)), ()
    )


@functools.partial(jax.jit, static_argnames="max_steps")
def _solve_design(
    pool: Rankings, labelled: Rankings | None, budget: ArrayLike, tolerance: ArrayLike, max_steps: int
) -> OptimalDesign:
    roots, held, rank = lax.stop_gradient(_whitened(pool, labelled, budget))
    wanted_gap = jnp.asarray(tolerance * rank, roots.dtype)
    last = _maximise(roots, held, wanted_gap, max_steps)
    status = first_status(
        (~jnp.isfinite(last.gap), Status.INVALID_INPUT),
        (last.gap > wanted_gap, Status.STEP_LIMIT),
        otherwise=Status.CONVERGED,
    )
    weights, certificate, gap = (
        without_derivative("A D-optimal design has no derivative.", part, (pool.features, labelled, budget))
        for part in (jax.nn.softmax(last.logits), jnp.max(last.leverage), last.gap)
    )
    return OptimalDesign(weights, certificate, gap, rank, status)


def d_optimal(
    features: Float[Any, "lists K d"],
    size: Int[Array, " lists"] | None = None,
    labelled: Rankings | None = None,
    budget: ArrayLike = 1,
    *,
    tolerance: ArrayLike = 1e-4,
    max_steps: int = 5000,
) -> OptimalDesign:
    """The shares p that maximise log det G on the span of the pool, which may lack rank.

    G is the sum of p_i V_i, and V_i the sum of x x' over the feature differences x within list i.

    Args:
        features: `[lists, K, d]`, the pool.
        size: `[lists]`, the number of items in each list, if they are padded.
        labelled: lists that already have labels.
        budget: how many new labels will join those.
        tolerance: the gap to reach, per dimension.
        max_steps: the iteration's limit; static.

    Returns:
        An `OptimalDesign`, with `weights` `[lists]` and their `certificate`.
    """
    pool, labelled = map(center_host_data, (Rankings(features, size=size), labelled))
    return _solve_design(pool, labelled, budget, tolerance, max_steps)


@functools.partial(jax.jit, static_argnames="repeats")
def allocate(
    pool: Rankings, weights: PerList, budget: ArrayLike, labelled: Rankings | None = None, repeats: bool = True
) -> Int[Array, " lists"]:
    """Whole numbers of labels: each list's share rounded down, then one at a time to the most uncertain list."""
    roots, held, _ = _whitened(pool, labelled, budget)
    counts = jnp.floor(weights * budget).astype(int)
    counts = counts if repeats else jnp.minimum(counts, 1)
    # A little of the continuous design stands in for directions that no label has reached yet.
    factor = cholesky(budget * held + information(roots, counts + 1e-3 * weights))
    roots = factor.whiten(lax.collapse(roots, 1)).reshape(roots.shape)

    def add_one(_: Array, state: tuple[Array, Lists]) -> tuple[Array, Lists]:
        counts, roots = state
        best = jnp.argmax(jnp.where(repeats | (counts == 0), jnp.sum(roots**2, axis=(0, 1)), -1))
        # Whiten again by (I + X X')^(-1/2), which differs from I only on the list's own span.
        axes, lengths, _ = jnp.linalg.svd(roots[..., best], full_matrices=False)
        shrunk = einsum("aj,akl->jkl", axes * (1 - lax.rsqrt(1 + lengths**2)), roots)
        return counts.at[best].add(1), roots - einsum("aj,jkl->akl", axes, shrunk)

    return lax.fori_loop(jnp.sum(counts), jnp.asarray(budget, counts.dtype), add_one, (counts, roots))[0]
