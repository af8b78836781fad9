"""Every differentiable function at a probability or radius of 0, against one-sided differences.

Each case is a function of t, which moves the zeros of a seeded model into the positive numbers. No
answer jumps there: every row may lead to state 0, so every policy keeps one closed class.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp

S, A, K, GAMMA = 6, 2, 4, 0.9
REACHED = 4
"""At t = 0 no transition leads to a state from this one on."""
STEP = 1e-6
STATE, ACTION = np.indices((S, A, K))[:2]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draw:
    """The tables with a first axis of 2 hold a distribution with zeros, and one without."""

    successors: jax.Array
    chances: jax.Array
    policies: jax.Array
    starts: jax.Array
    rewards: jax.Array
    costs: jax.Array
    value: jax.Array
    t: jax.Array

    @classmethod
    def of(cls, seed, t):
        rng = np.random.default_rng(seed)
        successors = np.c_[np.zeros(S * A, int), [1 + rng.permutation(S - 1) for _ in range(S * A)]]
        successors = successors.reshape(S, A, S)[..., :K]
        chances = 0.1 + rng.random((2, S, A, K))
        chances[0] *= (successors == 0) | (successors < REACHED) & (rng.random((S, A, K)) < 0.7)
        policies = np.stack([np.eye(A)[rng.integers(A, size=S)], rng.dirichlet(np.ones(A), S)])
        starts = np.stack([np.eye(S)[1], rng.dirichlet(np.ones(S))])
        costs = rng.random((S, A)) * np.arange(A)
        rewards = rng.normal(size=(S, A, K)) + 3 * costs[..., None]
        chances /= chances.sum(-1, keepdims=True)
        return cls(successors, chances, policies, starts, rewards, costs, rng.normal(size=S), t)

    def moved(self, pair):
        return pair[0] + self.t * (pair[1] - pair[0])

    @property
    def policy(self):
        return self.moved(self.policies)

    def still(self):
        return dataclasses.replace(self, t=0.0)

    def sparse(self, **options):
        lists = self.successors, self.moved(self.chances), self.rewards
        return jaxdp.sparse_mdp(*lists, start=self.moved(self.starts), **options)

    def dense(self, **options):
        rows = jnp.zeros((S, A, S)).at[STATE, ACTION, self.successors].add(self.moved(self.chances))
        return jaxdp.dense_mdp(rows, self.rewards[..., 0], start=self.moved(self.starts), **options)

    def function(self, tabulate):
        tables = self.moved(self.chances), self.successors, self.rewards
        sizes = {"states": S, "num_actions": A, "num_events": K}
        return jaxdp.function_mdp(_look_up, tables, **sizes, tabulate=tabulate)

    def listed(self):
        places = STATE, ACTION, np.broadcast_to((np.arange(K) * (STATE + 1)) % S, (S, A, K))
        columns = *places, self.moved(self.chances), self.rewards
        return jaxdp.from_transitions(*(x.ravel() for x in columns))

    def ending(self):
        """Its rows begin to lose mass."""
        rows = jaxdp.to_dense(self.still().dense())[0] * (1 - self.t * self.costs[..., None])
        return jaxdp.dense_mdp(rows, self.rewards[..., 0], may_end=True)

    def two_classes(self):
        """States 0 and 1 absorb."""
        absorbs = np.arange(S)[:, None, None] < 2
        successors = jnp.where(absorbs, STATE, self.successors)
        return jaxdp.sparse_mdp(successors, self.moved(self.chances), self.rewards, start=2)

    def intervals(self, *, opens, **options):
        chances = self.chances[0]
        down = jnp.where(chances > 0, self.t, 0)
        bounds = chances - down, chances + (self.t if opens else down)
        return jaxdp.interval_mdp(self.successors, *bounds, self.rewards, **options)


def _look_up(tables, state, action, event):
    return tuple(table[state, action, event] for table in tables)


def _fields(result, *names):
    return [getattr(result, name) for name in names]


def _value(mdp):
    return jaxdp.policy_iteration(mdp, GAMMA, max_gamma=GAMMA).value


def _average(mdp, **options):
    return _fields(jaxdp.average_reward(mdp, **options), "gain", "gains", "value")


def _constrained(x):
    found = jaxdp.solve_constrained(x.sparse(), GAMMA, x.costs, 1 + x.t)
    # In a state that is not reached the policy may jump, and its value with it.
    return [(x.moved(x.starts) * found.value).sum(), found.cost, found.multiplier]


def _soft(x):
    found = jaxdp.solve(x.dense(), GAMMA, temperature=0.5, max_gamma=GAMMA, tol=1e-12)
    return found.value, found.policy, jaxdp.log_policy(x.dense(), found.value, GAMMA, 0.5)


def _sweeping(solver, mdp):
    return solver(mdp, GAMMA, max_gamma=GAMMA, tol=1e-12).value


def _open_ball(mdp, radius):
    return jaxdp.robust_mdp(mdp, radius, keep_support=False)


ENDS = np.arange(S) == 0
CASES = {
    "average": lambda x: _average(x.sparse()),
    "constrained": _constrained,
    "stationary": lambda x: jaxdp.stationary_distribution(x.dense(), x.policy),
    "average of a policy": lambda x: _average(x.dense(), policy=x.policy, durations=1 + x.costs),
    "average with two classes": lambda x: _average(x.two_classes(), policy=x.policy),
    "average in a ball": lambda x: _average(_open_ball(x.still().dense(), x.t)),
    "value iteration": lambda x: _sweeping(jaxdp.value_iteration, x.function(True)),
    "modified": lambda x: _sweeping(jaxdp.modified_policy_iteration, x.function(False)),
    "listed": lambda x: _value(x.listed()),
    "ending": lambda x: _value(x.ending()),
    "soft": _soft,
    "gamma 0": lambda x: jaxdp.evaluate_policy(x.sparse(), x.policy, x.t, max_gamma=0.5).value,
    "gamma 1": lambda x: jaxdp.policy_iteration(x.sparse(terminal=ENDS), 1.0).value,
    "discounts": lambda x: _value(jaxdp.with_discounts(x.sparse(), x.policy)),
    "regret": lambda x: jaxdp.regret(jaxdp.with_rewards(x.sparse(), x.costs), x.policy, GAMMA),
    "a plan": lambda x: (
        jaxdp.backward_induction(x.sparse(), 3).value,
        jaxdp.evaluate_policy(x.sparse(), x.policy, GAMMA, horizon=3).value,
        jaxdp.occupancy(x.sparse(), x.policy, GAMMA, horizon=3),
    ),
    "visits": lambda x: (
        jaxdp.occupancy(x.sparse(terminal=ENDS), x.policy, 1.0),
        jaxdp.successor_representation(x.sparse(), x.policy, GAMMA),
        jaxdp.q_values(x.sparse(), x.value, GAMMA),
        jaxdp.to_dense(x.sparse()),
    ),
    "radius": lambda x: _value(jaxdp.robust_mdp(x.still().sparse(), x.t)),
    "nature": lambda x: [
        jaxdp.to_dense(jaxdp.worst_case(mdp, x.value, GAMMA))
        for mdp in (jaxdp.robust_mdp(x.sparse(), 0.0), _open_ball(x.dense(), 0.3))
    ],
    "intervals": lambda x: _value(x.intervals(opens=True)),
    "padded intervals": lambda x: [
        jaxdp.q_values(x.intervals(opens=False, optimistic=side), x.value, GAMMA)
        for side in (False, True)
    ],
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(len(CASES) - 1)
def test_the_derivative_is_that_of_the_side_that_exists(name):
    @jax.jit
    @jax.value_and_grad
    def weighed(t, x):
        results = jax.tree.leaves(CASES[name](dataclasses.replace(x, t=t)))
        flat = jnp.concatenate([jnp.ravel(y) for y in results])
        return flat @ np.random.default_rng(0).uniform(0.5, 1.5, len(flat))

    for seed in range(12):
        (here, slope), (near, _), (far, _) = (
            weighed(t, Draw.of(seed, 0.0)) for t in (0.0, STEP, 2 * STEP)
        )
        expected = float(4 * near - 3 * here - far) / (2 * STEP)
        assert float(slope) == pytest.approx(expected, rel=1e-5, abs=1e-5), seed
