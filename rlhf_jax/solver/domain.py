"""The ridge and the constraints of a fit."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from rlhf_jax.backend.algebra.linalg import Scalar, Vector, norm


class Domain(NamedTuple):
    """The regularisation of a fit."""

    ridge: Scalar
    bound: Scalar | None
    normal: Vector | None  # theta is orthogonal to it
    reward_mask: Vector | None = None  # the ridge and the ball leave the other entries of theta free

    def on_reward(self, values: Array) -> Array:
        return values if self.reward_mask is None else values * self.reward_mask

    @property
    def is_limited(self) -> Bool[Array, ""]:
        return (self.ridge > 0) | (self.bound is not None and jnp.isfinite(self.bound))


def clip_to_ball(theta: Vector, domain: Domain) -> Vector:
    if domain.bound is None:
        return theta
    return theta / (1 + domain.on_reward(jnp.maximum(norm(domain.on_reward(theta)) / domain.bound, 1) - 1))
