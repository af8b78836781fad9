"""The one gradient rule.

At the fixed point `v = r + gamma P v` under the returned policy, so a change in the inputs moves v
by

    dv = (I - gamma P)^-1 d(r + gamma P v).

That is one more linear solve, however many iterations found v. The rule calls itself for the value
on the right, which makes higher derivatives right as well.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxdp import linear
from jaxdp.bellman.episodes import graph
from jaxdp.bellman.soft import operator_for
from jaxdp.core.lanes import when
from jaxdp.core.solution import Solution
from jaxdp.linear import System
from jaxdp.models.base import MDP


class _Inputs(NamedTuple):
    mdp: MDP
    gamma: Array
    temperature: Array | None


def attach(
    solution: Solution, mdp: MDP, gamma: Array, temperature: Array | None, *, episodic: bool
) -> Solution:
    """The same solution, with the derivatives of its value and of a soft policy."""
    inputs = _Inputs(mdp, gamma, temperature)
    trusted = solution.error_bound < jnp.inf
    value = _fixed_point(episodic, inputs, solution.value, solution.policy, trusted)
    if temperature is None:
        return dataclasses.replace(solution, value=value)
    bellman = operator_for(*inputs)
    policy = bellman.greedy(bellman.q(value)).T
    return dataclasses.replace(solution, value=value, policy=policy + 0 * value[:, None])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fixed_point(
    episodic: bool, inputs: _Inputs, value: Array, policy: Array, trusted: Array
) -> Array:
    return value


@functools.partial(_fixed_point.defjvp, symbolic_zeros=True)
def _fixed_point_jvp(episodic: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    inputs, _, policy, trusted = primals
    answer = _fixed_point(episodic, *primals)
    value = jnp.where(jnp.isfinite(answer), answer, 0)
    bellman = operator_for(*inputs)
    if bellman.is_soft:  # The policy is optimal, so its own movement has no first-order effect.
        policy = bellman.greedy(bellman.q(value))
    system = bellman.system(policy)
    pinned = inputs.mdp.terminal | (answer == -jnp.inf)
    if episodic:
        pinned |= resting(system, trusted)

    leaves, structure = jax.tree.flatten(inputs)
    moved = {i: t for i, t in enumerate(jax.tree.leaves(tangents[0])) if _moves(t)}

    def residual(changed: dict[int, Array]) -> Array:
        current = [changed.get(i, leaf) for i, leaf in enumerate(leaves)]
        inputs = jax.tree.unflatten(structure, current)
        return jnp.where(pinned, 0, operator_for(*inputs).system(policy).residual(value))

    _, push = jax.jvp(residual, ({i: leaves[i] for i in moved},), (moved,))
    stopped = system._replace(discount=jnp.where(pinned, 0, system.discount))
    return answer, jnp.where(pinned, 0, solve_linear(stopped, push, trusted))


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def resting(system: System, active: Array) -> Array:
    """`[S]`, the states in which the chain stays forever at gamma 1. They count as terminal."""
    chain, flag = lax.stop_gradient(system.chain), active & (system.discount == 1)
    return when(flag, lambda: graph.recurrent(chain, flag), jnp.zeros(chain.num_states, bool))


def solve_linear(system: System, b: Array, active: Array, *, transpose: bool = False) -> Array:
    """`(I - discount P)^-1 b`, or with P transposed. Differentiable, and NaN if the solve fails."""
    frozen = lax.stop_gradient(system)

    def solver(transposed: bool) -> Any:
        def solve(_: Any, b: Array) -> Array:
            enough = 1e-11 * jnp.abs(b).max()
            system = frozen._replace(rewards=b)
            solved = linear.solve(system, active=active, enough=enough, transpose=transposed)
            return jnp.where((b == 0).all(), 0, jnp.where(solved.ok & active, solved.x, jnp.nan))

        return solve

    apply = linear.transposed(system.apply, b) if transpose else system.apply
    return lax.custom_linear_solve(apply, b, solver(transpose), solver(not transpose))
