"""Value iteration in place: each backup reads the newest values, and so carries news further."""

import dataclasses
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import norm, peak
from jaxdp.fast.adaptive import Sweeper
from jaxdp.models import capabilities
from jaxdp.models.ordered import pass_in_order
from jaxdp.textbook.algorithms import Algorithm, Iterate, Pace, Step
from jaxdp.textbook.bellman import Bellman

if TYPE_CHECKING:
    from jaxdp.fast.equation import FastBellman


@model
class GaussSeidel(Algorithm):
    """States are backed up one by one, in the order of their numbers."""

    is_sweeping = True

    def step(self, bellman: Bellman, old: Iterate, pace: Pace) -> Step:
        mdp, gamma = bellman.mdp, bellman.discount.gamma
        rewards, leak, terminal = mdp.rewards, bellman.leak, mdp.terminal

        def update(s: Array, v: Array) -> Array:
            drift = capabilities.drift_at(mdp, s, v)
            advantages = rewards[:, s] + gamma * drift - leak[:, s] * v[s]
            return v.at[s].add(bellman.rule.best(advantages, terminal[s]))

        def sweep(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            return pair[1], lax.fori_loop(0, mdp.num_states, update, pair[1])

        previous, value = lax.fori_loop(0, pace.sweeps, sweep, (old.value, old.value))
        return Step(Iterate(value), bellman.backup(value) - value, pace.sweeps, value - previous)


@model
class Relaxation(Sweeper):
    """Turns of the model's own fastest kind of pass. On a grid that is in red-black order."""

    def guess(self, bellman: Bellman) -> Array | None:
        if not capabilities.relaxes_in_place(bellman.mdp):
            return None
        # A pass in place gains only on values below the answer. From above, the maximum over
        # actions picks the neighbours that have not come down yet.
        worst = -peak(-bellman.mdp.reward_range()[1]) / bellman.discount.complement
        return jnp.where(bellman.mdp.terminal | ~bellman.mdp.has_end, 0, worst)

    def step(self, bellman: "FastBellman", old: Iterate, pace: Pace) -> Step:  # type: ignore[override]
        previous = bellman.relax(old.value, pace.sweeps)
        value = bellman.backup(previous)
        return self.end_turn(bellman, pace, value, value - previous)


@model
class ByComponents(Algorithm):
    """Topological value iteration (Dai and Goldsmith, 2007).

    Each strongly connected component is finished before those that lead into it, so the acyclic
    part of a model costs one pass.
    """

    patience: int = dataclasses.field(metadata=STATIC)
    """Cycles that need more work than this many sweeps of the whole model are left unfinished."""

    is_exact = True

    def step(self, bellman: Bellman, old: Iterate, pace: Pace) -> Step:
        unit = jnp.minimum(norm(bellman.best(bellman.q(None))), 1)

        def back_up(bellman: Bellman, value: Array, _: None) -> tuple[Array, None]:
            new = bellman.best(bellman.q(value))
            # A cycle is repeated until it changes no more, so a change of mere rounding is dropped.
            noise = bellman.mdp.relative_error * (abs(new) + unit) / 4
            return jnp.where(abs(new - value) > noise, new, value), None

        value = pass_in_order(back_up, bellman, old.value, None, bellman.active, self.patience)[0]
        return Step(Iterate(value), bellman.backup(value) - value, 2, is_last=True)
