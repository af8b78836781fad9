"""Policy iteration that looks several steps ahead, which takes over from slow sweeps."""

import jax.numpy as jnp
from jax import Array

from jaxdp.algorithms.base import Pace, Step
from jaxdp.algorithms.policy_iteration import PolicyIteration
from jaxdp.bellman.equation import Bellman
from jaxdp.core.reductions import pick
from jaxdp.models.base import model

_BACKUPS = 64
"""They cost about as much as one sparse elimination."""
_FEWEST_STATES = 2**12
"""In a smaller model an evaluation takes milliseconds, less than compiling the backups would."""


@model
class LookAhead(PolicyIteration):
    """Each policy is greedy for several backups of the last one's value (Efroni and others, 2018).

    A plain improvement reaches only the states next to those whose values have risen, so a wide
    model would need an evaluation for each layer of states.
    """

    def step(self, bellman: Bellman, value: Array, policy: Array, pace: Pace) -> Step:
        step = super().step(bellman, value, policy, pace)
        if policy.ndim == 2 or bellman.mdp.num_states < _FEWEST_STATES:
            return step
        backups = jnp.where(step.is_last, 0, _BACKUPS)
        q = bellman.q(bellman.backup(step.value, backups))
        is_kept = step.is_last | pick(bellman.ties(q), step.memory)
        better = bellman.repair(jnp.where(is_kept, step.memory, bellman.greedy(q)), step.memory)
        return step._replace(memory=better, sweeps=step.sweeps + backups)
