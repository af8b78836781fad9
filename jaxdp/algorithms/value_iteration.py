"""Value iteration: `v <- T v`."""

from jax import Array, lax

from jaxdp.algorithms.base import Algorithm, Pace, Step
from jaxdp.bellman.equation import Bellman
from jaxdp.models.base import model


@model
class Jacobi(Algorithm):
    """Every state is backed up from the old values."""

    is_sweeping = True
    is_synchronous = True

    def step(self, bellman: Bellman, value: Array, memory: None, pace: Pace) -> Step:
        previous = bellman.backup(value, pace.iterations - 1)
        value = bellman.backup(previous)
        moved = value - previous
        # The next change is a discounted mean of this one.
        return Step(value, bellman.discount.gamma * moved, pace.iterations, moved=moved)


@model
class GaussSeidel(Algorithm):
    """States are backed up in order, each from the newest values."""

    is_sweeping = True

    def step(self, bellman: Bellman, value: Array, memory: None, pace: Pace) -> Step:
        mdp, gamma = bellman.mdp, bellman.discount.gamma
        rewards, leak, terminal = mdp.rewards, bellman.leak, mdp.terminal

        def update(s: Array, v: Array) -> Array:
            advantages = rewards[:, s] + gamma * mdp.drift_at(s, v) - leak[:, s] * v[s]
            return v.at[s].add(bellman.rule.best(advantages, terminal[s]))

        def sweep(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            return pair[1], lax.fori_loop(0, mdp.num_states, update, pair[1])

        previous, value = lax.fori_loop(0, pace.iterations, sweep, (value, value))
        return Step(value, bellman.backup(value) - value, pace.iterations, moved=value - previous)
