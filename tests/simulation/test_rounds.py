"""What a stateful query rule can read from a `Round`."""

import jax
import jax.numpy as jnp
import pytest

import rlhf_jax as rj


class Reader(rj.StatefulQueryRule):
    """The winner of the last duel meets a random challenger. It is read from `history` or from `last_answers`."""

    finite = True
    field: str = "history"

    def step(self, key, state, round):
        if self.field == "history":
            rows = round.history
            index = jnp.maximum(round.number * self.batch - 1, 0)
        else:
            rows, index = round.last_answers, -1
        winner = jnp.where(rows.weight[index] > 0, rows.extras["action"][index, 0], 2)
        pairs = jax.random.randint(key, (self.batch, 2), 0, 3).at[:, 0].set(winner)
        return state, round.instance.queries_at(jnp.zeros(self.batch, int), pairs)


class UnmergedReader(Reader):
    finite = False


@pytest.mark.parametrize(
    "rule",
    [Reader(), Reader(field="last_answers"), Reader(field="last_answers", batch=2), UnmergedReader("last_answers")],
    ids=["history", "last_answers", "batch", "unmerged"],
)
def test_rule_reads_the_previous_round(rule):
    def includes_last_winner(trial):
        actions = trial.data.extras["action"].reshape(-1, rule.batch, 2)
        last_winners = jnp.append(2, actions[:-1, -1, 0])
        return jnp.mean(jnp.any(actions == last_winners[:, None, None], axis=-1))

    # The problem's own queries have no extras, unlike those of the rule.
    config = {"reps": 4, "n": 60, "problem": {"kind": "items", "count": 3}, "metrics": [includes_last_winner]}
    trials = rj.run(config | {"methods": {"rule": {"ridge": 1.0, "queries": rule}}}).trials
    assert trials["includes_last_winner"].tolist() == [1] * 4


def test_adaptive_queries_are_unaffected_by_a_ridge_below_rounding():
    def count_distinct_queries(trial):
        return jnp.sum(jnp.zeros(3).at[trial.data.extras["state"]].set(1))

    # The third feature is the sum of the others, so the Hessian is singular.
    features = [[[a, b, a + b], [0, 0, 0]] for a, b in [(0.1, 0.1), (1.3, 0), (0, 0.7)]]
    problem = {"kind": "bandit", "features": features, "theta": [0, 0, 0]}
    method = {"ridge": 1.0, "queries": {"kind": "adaptive", "batch": 1, "ridge": 1e-9}}
    config = {"reps": 4, "n": 60, "problem": problem, "metrics": [count_distinct_queries], "methods": {"rule": method}}
    assert rj.run(config).trials["count_distinct_queries"].tolist() == [2] * 4  # the short difference is never asked
