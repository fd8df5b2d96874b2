"""Sigma_D, and the other summaries of the queries that do not depend on the answers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.backend.algebra.linalg import Matrix, Scalar, as_float, inner
from rlhf_jax.data.ranking_table import RankingTable, masked, tabulate
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.likelihoods.base import QuerySummary, Theorem
from rlhf_jax.likelihoods.objectives.choices import ChoiceObjective
from rlhf_jax.likelihoods.objectives.pairs import PairObjective


def plackett_luce_on(table: RankingTable) -> PairObjective | ChoiceObjective:
    return PairObjective.of(table) if table.shape[0] == 2 else ChoiceObjective(table)


def informative_weight(table: RankingTable) -> jax.Array:
    """Each row's weight, or zero where no choice was made."""
    stages = table.stages()
    return table.weighted(masked(jnp.ones_like(table.sizes()), None if stages is None else stages[0]))


def build_sigma_objective(table: RankingTable) -> PairObjective | ChoiceObjective:
    """The objective whose Hessian at zero is Sigma_D."""
    sizes, weight = table.sizes(), informative_weight(table)
    rows = table.shape[1]
    # One choice among k equal items has 1/k times their centred outer products as its Hessian.
    scaled = weight * 2 * sizes / jnp.maximum(sizes - 1, 1) / jnp.where(jnp.any(weight != 0), jnp.sum(weight), 1)
    one_choice = dataclasses.replace(table, depth=jnp.ones(rows, jnp.int32), weight=scaled)
    return plackett_luce_on(one_choice)


def table_sigma(table: RankingTable) -> Matrix:
    return build_sigma_objective(table).derivatives(table.origin())[1]


def _longest_feature(data: Rankings, table: RankingTable) -> Scalar:
    squares = jnp.zeros_like(table.sizes()) + (table.items is not None)
    if data.features is not None:
        features = as_float(data.features)
        squares = squares + jnp.max(masked(inner(features, features).T, table.offered), axis=0)
    return jnp.sqrt(jnp.max(masked(squares, informative_weight(table) != 0), initial=0))


def widest_difference(table: RankingTable) -> Scalar:
    """The largest distance between two items of one query."""
    slots = table.shape[0]

    def widest_from(slot: jax.Array) -> Scalar:
        squares = jnp.sum((table.features - table.features[:, slot, None]) ** 2, axis=0)
        if table.items is not None:
            squares = squares + 2 * (table.items != table.items[slot])
        return jnp.max(masked(squares, informative_weight(table) != 0), initial=0)

    # Padding repeats the first item, so it adds no pair of its own.
    return jnp.sqrt(jnp.max(jax.lax.map(widest_from, np.arange(slots - 1))))


def summarise_queries(data: Rankings, theorem: Theorem) -> QuerySummary:
    table = tabulate(data)
    weight = informative_weight(table)
    largest = jnp.max(masked(table.sizes(), weight != 0), initial=2)
    theorem = "pairs" if data.shape[1] == 2 else theorem
    single = table.depth is not None and jnp.all((table.depth <= 1) | (weight == 0))
    return QuerySummary(
        table_sigma(table), jnp.sum(weight), _longest_feature(data, table), jnp.log(largest), theorem, single
    )
