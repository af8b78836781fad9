"""Models that may be stopped, which ends the episode. Gamma 1 is solved on these.

Their means are taken as `value + drift`. A row that sums to 1 only up to rounding would otherwise
add to a constant value in every sweep, and with no discount that builds up around a free cycle.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.control import any_lane
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import anywhere, pick, top
from jaxdp.models import capabilities
from jaxdp.models.scaled import Stopped
from jaxdp.textbook.chain import follow
from jaxdp.textbook.model import MDP, View


@model
class Stoppable(View):
    """A model with other rewards, and with one more action, "stop", which comes last."""

    rewards: Array
    """`[A + 1, S]`."""
    terminal: Array
    near_one: Array | None = None
    """False in a lane whose gamma is not near 1. None if there is no such lane."""
    differs: Array | None = None
    """False in a lane in which nothing is changed and no cycle is free. There the inner model's own
    sweeps do, which are several times as fast."""

    @property
    def ending(self) -> Array:
        return _with_stop(self.mdp.ending, 1)

    @property
    def has_end(self) -> Array:
        return self.mdp.has_end | anywhere(self.available[-1])

    @property
    def row_errors(self) -> Array | None:
        errors = self.mdp.row_errors
        return None if errors is None else _with_stop(errors, 0)

    def expect(self, value: Array) -> Array:
        return _with_stop(self.mdp.expect(value), 0)

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        return _with_stop(self.mdp.drift(value, through), 0)

    def drift_at(self, state: Array, value: Array) -> Array:
        return _with_stop(capabilities.drift_at(self.mdp, state, value), 0)

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        successors, chances = self.mdp.successors_of(state)
        return _with_stop(successors, 0), _with_stop(chances, 0)

    def largest(self, value: Array) -> Array:
        return _with_stop(self.mdp.largest(value), -jnp.inf)

    def _going_on(self, value: Array, gamma: Array) -> Array:
        """`q` of the actions other than "stop"."""
        mdp = self.mdp
        return self.rewards[:-1] + gamma * ((1 - mdp.ending) * value[None] + mdp.drift(value))

    def _q(self, value: Array, gamma: Array) -> Array:
        return jnp.concatenate([self._going_on(value, gamma), self.rewards[-1:]])

    def _backups(self, value: Array, gamma: Array, count: Array | int) -> Array:
        def back_up(_: Array, value: Array) -> Array:
            return jnp.maximum(top(self._going_on(value, gamma)), self.rewards[-1])

        return lax.fori_loop(0, count, back_up, value)

    def q(self, value: Array, gamma: Array) -> Array:
        return _either(
            self.near_one,
            lambda: self._q(value, gamma),
            lambda: _with_stop(self.mdp.q(value, gamma), -jnp.inf),
        )

    def backups(self, value: Array, gamma: Array, count: Array | int) -> Array:
        inputs = value, gamma, count
        return _either(
            self.differs,
            lambda: self._backups(*inputs),
            lambda: capabilities.backups(self.mdp, *inputs),
        )

    @property
    def relaxes_in_place(self) -> bool:  # type: ignore[override]
        return capabilities.relaxes_in_place(self.mdp)

    def relax(self, value: Array, gamma: Array, count: Array | int) -> Array:
        inputs = value, gamma, count
        return _either(
            self.differs,
            lambda: self._backups(*inputs),
            lambda: capabilities.relax(self.mdp, *inputs),
        )

    def restrict(self, action: Array) -> MDP:
        stops = action == self.mdp.num_actions
        chain = follow(self.mdp, jnp.where(stops, 0, action))
        return Stopped(chain, stops, pick(self.rewards, action)[None])


def _either(flag: Array | None, own: Callable[[], Array], inner: Callable[[], Array]) -> Array:
    return own() if flag is None else lax.cond(any_lane(flag), own, inner)


def _with_stop(table: Array, stopping: float) -> Array:
    return jnp.concatenate([table, jnp.full_like(table[:1], stopping)])
