"""Whether a point is the optimum of a convex loss, judged from its gradient and the Hessian of a sample of the rows.

Every row adds curvature. So if the sample alone has full rank and allows only a negligible step, the optimum exists, is
unique and has been reached.
"""

from typing import NamedTuple

from jaxtyping import Array, Bool

from rlhf_jax.backend.algebra.factorisations import cholesky
from rlhf_jax.backend.algebra.linalg import Scalar, Vector, add_diagonal, epsilon
from rlhf_jax.solver.geometry import has_full_rank
from rlhf_jax.solver.objective import Objective

_SLACK = 6  # a Newton step is longer than the one that L-BFGS takes


class SampleRows(NamedTuple):
    """The loss on a sample of the rows."""

    objective: Objective
    share: Scalar  # of the total weight
    roughness: float  # about how much longer the sample's Newton step is for having few rows per feature


def is_optimal(sample: SampleRows, ridge: Scalar, theta: Vector, gradient: Vector, at_zero: Vector) -> Bool[Array, ""]:
    """`at_zero` is about the diagonal of the whole Hessian at zero.

    Rank is judged against that, since under separation all of the curvature sinks together.
    """
    hessian = add_diagonal(sample.objective.derivatives(theta)[1], sample.share * ridge)
    margin = sample.objective.margin(cholesky(hessian).solve(gradient))
    # The other rows can only shorten the sample's step, and by about its share they do.
    negligible = margin * sample.share <= _SLACK * sample.roughness * epsilon(theta) ** (2 / 3)
    return has_full_rank(hessian, sample.share * at_zero) & (margin <= 0.25) & negligible
