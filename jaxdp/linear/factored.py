"""One system with many right-hand sides, by one LU factoring.

It is fast, but loses digits as episodes grow longer, so the caller must check its answer.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.reductions import roundoff
from jaxdp.models import capabilities
from jaxdp.models.dense import DenseMDP
from jaxdp.models.transitions import knows_rows
from jaxdp.textbook.chain import follow
from jaxdp.textbook.model import MDP

_SWEEPS_A_SOLVE, _DENSE_SPEED = 1000, 50
"""An iterative solve takes about this many sweeps, and LAPACK does this many multiply-adds in the
time that a sweep does one."""
_ROUNDINGS = 64
"""The factors lose up to about 16 roundings for each step of an episode. This leaves a margin."""


def pays(mdp: MDP, policy: Array, sides: int) -> bool:
    """Whether factoring beats an iterative solve for each of this many right-hand sides."""
    work = capabilities.work(mdp) // (mdp.num_actions if policy.ndim == 1 else 1)
    return mdp.num_states**3 < _DENSE_SPEED * _SWEEPS_A_SOLVE * work * sides


def error(steps: Array) -> Array:
    """The share of an answer that may be wrong, if episodes take this many discounted steps."""
    return _ROUNDINGS * roundoff(steps) * steps


def solve(mdp: MDP, policy: Array, gamma: Array, sides: Array) -> Array:
    """`(I - gamma P)^-1 sides`, `[S, F]`, with P the policy's transitions."""
    identity = jnp.eye(mdp.num_states, dtype=mdp.dtype)
    return jnp.linalg.solve(identity - gamma * _matrix(mdp, policy), sides)


def _matrix(mdp: MDP, policy: Array) -> Array:
    chain, states = follow(mdp, policy), jnp.arange(mdp.num_states, dtype=jnp.int32)
    if isinstance(chain, DenseMDP):
        return chain.matrix
    if not knows_rows(mdp):
        return lax.map(lambda s: chain.expect((states == s).astype(mdp.dtype))[0], states).T
    successors, chances = jax.vmap(chain.successors_of)(states)
    return (
        jnp.zeros((len(states),) * 2, mdp.dtype).at[states[:, None, None], successors].add(chances)
    )
