"""The Bellman operator for episodes: some actions ruled out, and one more added, "stop"."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp import linear
from jaxdp.bellman.bounds import Bounds
from jaxdp.bellman.episodes import certificate, graph
from jaxdp.bellman.operator import Bellman, Start
from jaxdp.core.lanes import repeat, when
from jaxdp.core.reductions import first, first_best, near_best, norm, one_hot, pick, roundoff, top
from jaxdp.linear import System
from jaxdp.models.base import MDP
from jaxdp.models.chain import follow


class Rules(NamedTuple):
    """What `analysis` found out about a model."""

    allowed: Array
    """`[A, S]`, the available actions that keep an end certain."""
    may_stop: Array
    """`[S]`, where action A, "stop", is allowed. It stands for earning 0 forever."""
    rest: Array
    """`[S]`, the action that does what "stop" stands for."""
    doomed: Array
    """`[S]`, states that must pay forever. They stop while solving, and are published as -inf."""
    safe: Array
    """`[S]`, a policy that surely ends or stops."""
    sticky: Array
    """Whether a cycle costs nothing, so that a value which is too high never comes down."""
    mixed: Array | bool
    """Whether there are both gains and losses, so that zero can be too high and too low at once."""


class EpisodicBellman(Bellman):
    """Tables have A + 1 rows here, the last for "stop"."""

    is_episodic = True

    def __init__(self, mdp: MDP, gamma: Array, active: Array, rules: Rules) -> None:
        super().__init__(mdp, gamma, active)
        self.rules = rules
        self.stop = mdp.num_actions

    def _with_stop(self, table: Array, stopping: Array, at: Array | slice = slice(None)) -> Array:
        moving = jnp.where(self.rules.allowed[:, at], table, -jnp.inf)
        stopping = jnp.where(self.rules.may_stop[at], stopping, -jnp.inf)
        return jnp.concatenate([moving, stopping[None]])

    def advantages(self, value: Array) -> Array:
        return self._with_stop(super().advantages(value), -value)

    def advantages_at(self, state: Array, value: Array, rewards: Array, leak: Array) -> Array:
        advantages = super().advantages_at(state, value, rewards, leak)
        return self._with_stop(advantages, -value[state], state)

    def rounding(self, value: Array) -> Array:
        return jnp.pad(super().rounding(value), ((0, 1), (0, 0)))

    # Backups go through advantages: with no discount to pull it back, the rounding of a plain
    # backup would build up around a free cycle.

    def q(self, value: Array) -> Array:
        return value[None] + self.advantages(value)

    def backup(self, value: Array) -> Array:
        return value + self.change(value)

    def policy_backup(self, system: System, value: Array) -> Array:
        return value + system.residual(value)

    def system(self, policy: Array) -> System:
        if policy.ndim == 1:
            stopped = policy == self.stop
            moves = jnp.where(stopped, self.rules.rest, policy)
        else:
            stopped, moves = policy[-1] > 0, policy[:-1]
        chain = follow(self.mdp, moves)
        rewards = jnp.where(stopped, 0, chain.rewards[0])
        return System(chain, jnp.where(stopped, 0, self.gamma), rewards)

    def evaluate(
        self, policy: Array, guess: Array, enough: Array, active: Array
    ) -> tuple[Array, Array]:
        """Stays below V* if the guess does: a value that overshoots would stick in a free cycle."""
        # A greedy policy stalls only on ties, so other tied actions can mend it at no loss.
        tied = near_best(self.advantages(guess), 16 * roundoff(guess) * norm(guess))
        policy = self.repair(policy, self._progressing(tied, active))
        solved = linear.solve(self.system(policy), guess, active=active)
        is_rising = (self.gamma == 1) | self.rules.sticky
        value = self.pin(jnp.where(is_rising, jnp.maximum(solved.x, guess), solved.x))
        return jnp.where(solved.ok, value, guess), solved.sweeps

    def bounds(self) -> Bounds:
        bounds, rules = super().bounds(), self.rules
        rests = (rules.may_stop & ~rules.doomed).any()
        return bounds._replace(has_end=bounds.has_end | rests)

    def repair(self, policy: Array, previous: Array) -> Array:
        """Keep the previous action wherever the new policy would never end."""
        fallback = previous if previous.ndim == 1 else self.rules.safe
        return _replace_where(self.never_ends(policy), fallback, policy)

    def never_ends(self, policy: Array) -> Array:
        """`[S]`, the states from which the policy has no way to an end."""
        system, undiscounted = self.system(policy), self.active & (self.gamma == 1)
        return undiscounted & ~graph.may_reach(system.chain, system.leak > 0, undiscounted)

    def _usable(self, policy: Array, active: Array) -> tuple[Array, Array]:
        """This policy, changed as little as it takes to end in a countable time, and its value."""
        rules = self.rules
        if policy.ndim == 1:
            forbidden = ~pick(jnp.concatenate([rules.allowed, rules.may_stop[None]]), policy)
        else:
            forbidden = top((policy > 0) & ~rules.allowed) | rules.doomed
            policy = jnp.pad(policy, ((0, 1), (0, 0)))
        policy = self.repair(_replace_where(forbidden, rules.safe, policy), rules.safe)

        def attempt(n: Array, _: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            tried = _replace_where(jnp.broadcast_to(n > 0, rules.safe.shape), rules.safe, policy)
            system = self.system(tried)
            # Its value, and the length of its episodes: both must be computable.
            sides = jnp.stack([system.rewards, jnp.ones_like(system.rewards)])
            solve = jax.vmap(lambda b: linear.solve(system._replace(rewards=b), active=active))
            solved = solve(sides)
            return tried, solved.x[0], solved.ok.all()

        start = policy, jnp.zeros_like(self.mdp.start), ~active
        return repeat(lambda n, state: (n < 2) & ~state[2], attempt, start)[:2]

    def first_policy(self, start: Start) -> Array:
        if start.policy is not None:
            return self._usable(start.policy, self.active)[0]
        if start.value is not None:
            return self._usable(self.greedy(self.q(self.pin(start.value))), self.active)[0]
        return self.rules.safe

    def first_value(self, start: Start, *, from_below: bool = False) -> Array:
        """The caller's value or zero where that is sound, and else the value of a policy.

        A policy's value is at most V*, and sweeps from it rise to V* whatever the cycles.
        """
        rules, value = self.rules, jnp.zeros_like(self.mdp.start)
        unsound: Array | bool = rules.mixed is not False and rules.mixed & rules.sticky
        if start.value is not None:
            value = self.pin(start.value)
            # Without a discount a wild guess comes down by only one reward a sweep.
            is_wild = ~(norm(self.change(value)) <= norm(self.change(jnp.zeros_like(value))))
            is_wild |= roundoff(value) * norm(value) > 1e-3 * self.bounds().reward_size
            unsound = rules.sticky | is_wild
        if from_below:
            unsound = True
        if unsound is False:
            return value
        # If nothing gains and every state can pay 0, V* is 0, which sweeps from below never reach.
        is_zero = norm(self.change(jnp.zeros_like(value))) == 0
        value, restart = jnp.where(is_zero, 0, value), self.active & unsound & ~is_zero
        policy = rules.safe if start.value is None else self.greedy(self.q(value))
        return when(restart, lambda: self.pin(self._usable(policy, restart)[1]), value)

    def pin(self, value: Array) -> Array:
        return jnp.where(self.mdp.terminal | self.rules.doomed, 0, value)

    def _progressing(self, tied: Array, active: Array) -> Array:
        """A policy that ends, made of tied actions wherever that is possible."""
        reach = graph.attract(self.mdp, tied[:-1], self.mdp.ending, tied[-1], active)
        stuck = jnp.where(self.gamma == 1, self.rules.safe, first(tied))
        return jnp.where(tied[-1], self.stop, jnp.where(reach.states, reach.action, stuck))

    def quickest(self, tied: Array) -> tuple[Array, Array]:
        """Among the tied actions, the policy that ends soonest, and its expected steps.

        A tie that stalls is not optimal: staking nothing ties with the best bet, and never wins.
        This is policy iteration on the number of steps.
        """
        mdp, policy = self.mdp, self._progressing(tied, self.active)

        def shorten(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            policy, steps, live = state
            system = self.system(policy)._replace(rewards=jnp.ones_like(steps))
            solved = linear.solve(system, steps, active=live, enough=1e-4)
            steps = solved.x
            fall = self.leak * steps[None] - self.gamma * mdp.drift(steps)
            saved = jnp.where(tied, self._with_stop(fall, steps) - 1, -jnp.inf)
            margin = jnp.minimum(1 / 64 + 8 * roundoff(steps) * steps, 1 / 4)
            most = top(saved)
            # Saving more than -1 step is what makes the next policy end too.
            ends = solved.ok & (most > -1 / 4)
            better = jnp.where(ends, first_best(saved, margin), policy)
            return better, steps, solved.ok & (most > 2 * margin).any()

        start = policy, jnp.zeros_like(mdp.start), self.active
        return repeat(lambda n, state: state[2] & (n < 32), shorten, start)[:2]

    def conclude(self, value: Array, margin: Array, certify: Array) -> tuple[Array, Array]:
        advantages, rounding = self.advantages(value), self.rounding(value)
        unit = roundoff(value) * norm(value)
        margin = jnp.maximum(margin, 2 * unit + jnp.minimum(2 * norm(top(advantages)), 16 * unit))
        policy, steps = self.quickest(self.ties(advantages, rounding, margin))
        bound = when(
            certify,
            lambda: certificate.error_bound(self, value, policy, steps, certify),
            jnp.array(jnp.inf, value.dtype),
        )
        return policy, bound

    def publish(self, value: Array, policy: Array) -> tuple[Array, Array]:
        rules = self.rules
        policy = jnp.where(policy == self.stop, rules.rest, policy)
        return jnp.where(rules.doomed, -jnp.inf, value), policy


def _replace_where(states: Array, actions: Array, policy: Array) -> Array:
    """Take `actions` in these states, and follow `policy`, of either kind, in the others."""
    if policy.ndim == 1:
        return jnp.where(states, actions, policy)
    return jnp.where(states[None], one_hot(actions, len(policy)), policy)
