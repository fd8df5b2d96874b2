"""An estimator that stops after so many optax steps, as practitioners' reward models do."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float

from rlhf_jax.backend.algebra.linalg import Vector
from rlhf_jax.backend.algebra.subspace import on_plane
from rlhf_jax.backend.one_kernel import filter_one_kernel
from rlhf_jax.base.errors import SettingError
from rlhf_jax.base.settings import Count, Positive, Probability
from rlhf_jax.data.demonstrations import Data
from rlhf_jax.data.ranking_table import tabulate
from rlhf_jax.data.rankings import Rankings
from rlhf_jax.likelihoods.base import Likelihood
from rlhf_jax.likelihoods.objectives.pairs import PairObjective
from rlhf_jax.simulation.trial import Estimate, Estimator, Sample
from rlhf_jax.solver.domain import Domain, clip_to_ball

_PATH_POINTS = 50


class Descent(Estimator, accepts_padding=True):
    """`steps` steps from zero on the summed loss and the ridge, each projected on the ball and the plane.

    With `smoothing`, each pair's label moves that share of the way to the model's own chance after every step. This is
    iterative data smoothing: a pair that was seen once soon stops pulling on its items.
    """

    steps: Count = 1000
    learning_rate: Positive = 0.001
    optimiser: Literal["sgd", "adam"] = "sgd"
    smoothing: Probability | None = None

    def __call__(self, sample: Sample) -> Estimate:
        data, learner, likelihood = sample.data, sample.learner, sample.likelihood
        likelihood.check(data)
        if learner.firth:
            raise SettingError("firth", "it has no effect on gradient steps; leave it out")
        is_bradley_terry = isinstance(data, Rankings) and data.shape[1] == 2 and likelihood.is_exact(data) is True
        if self.smoothing is not None and (not is_bradley_terry or likelihood.extra_count):
            raise SettingError("estimator.smoothing", "it needs pairs, and the plain likelihood")
        objective = likelihood.objective(data)
        ridge, bound = jax.tree.map(jnp.asarray, (learner.ridge, learner.bound))
        domain = Domain(ridge, bound, objective.plane_normal(learner.sum_zero), objective.reward_mask())
        marks = np.unique(np.ceil(np.linspace(0, self.steps, _PATH_POINTS + 1)).astype(np.int32))
        path = _descend(self, likelihood, data, domain, jnp.asarray(marks))
        return Estimate(sample.as_fit(path[-1]), data, sample.instance.env, path=(jnp.asarray(marks), path))


@filter_one_kernel
def _descend(
    own: Descent, likelihood: Likelihood, data: Data, domain: Domain, marks: Array
) -> Float[Array, "points d"]:
    """theta after each of these numbers of steps."""
    objective, optimiser = likelihood.objective(data), getattr(optax, own.optimiser)(own.learning_rate)
    table = tabulate(data) if own.smoothing is not None and isinstance(data, Rankings) else None

    def step(_: Array, state: tuple) -> tuple:
        theta, memory, doubt = state  # doubt is one less the soft label
        # With l the logistic loss, (1 - doubt) l(z) + doubt l(-z) = l(z) + doubt z.
        gradient = (objective if table is None else PairObjective.of(table, -doubt)).gradient(theta)
        update, memory = optimiser.update(gradient + domain.ridge * domain.on_reward(theta), memory)
        theta = clip_to_ball(on_plane(theta + update, domain.normal), domain)
        return (
            theta,
            memory,
            doubt if table is None else doubt + own.smoothing * (jax.nn.sigmoid(-table.margins(theta)[0]) - doubt),
        )

    def until(state: tuple, span: tuple[Array, Array]) -> tuple[tuple, Vector]:
        state = lax.fori_loop(*span, step, state)
        return state, state[0]

    origin = objective.origin()
    first = origin, optimiser.init(origin), None if table is None else jnp.zeros(table.shape[1], origin.dtype)
    return lax.scan(until, first, (jnp.append(marks[:1], marks[:-1]), marks))[1]
