"""The one gradient rule.

At the fixed point `v = r + gamma P v` under the returned policy, so a change in the inputs moves v
by

    dv = (I - gamma P)^-1 d(r + gamma P v).

That is one more linear solve, however many iterations found v. It is written in terms of the
solver's own result, which makes higher derivatives right as well. It does not hold for an iterate
that has not converged, so the derivative of that is NaN.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxdp import linear
from jaxdp.bellman.equation import Bellman
from jaxdp.core.lanes import when
from jaxdp.core.solution import Solution
from jaxdp.episodes import graph
from jaxdp.linear import System
from jaxdp.solvers.problem import Problem


def tangents(solution: Solution, problem: Problem, moved: Any, others: Any, ends: bool) -> Solution:
    """How a solution moves with its problem. With `ends`, gamma may be 1."""

    def moving(tree: Any) -> dict[int, Array]:
        leaves = enumerate(jax.tree.leaves(tree))
        real = ((i, t) for i, t in leaves if not isinstance(t, SymbolicZero))
        return {i: t for i, t in real if t.dtype != jax.dtypes.float0}

    found = _tangents(solution, problem, moving(moved), moving(others), ends)
    still = jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), solution)
    history = found.pop("history", None)
    history = history and dataclasses.replace(still.history, **history)
    return dataclasses.replace(still, **found, history=history)


@functools.partial(jax.jit, static_argnames="ends")
def _tangents(
    solution: Solution, problem: Problem, moved: dict[int, Array], others: Any, ends: bool
) -> dict[str, Any]:
    leaves, structure = jax.tree.flatten(problem)
    point = {i: leaves[i] for i in moved}

    def equation(changed: dict[int, Array]) -> Bellman:
        now = jax.tree.unflatten(structure, [changed.get(i, x) for i, x in enumerate(leaves)])
        return Bellman(now.subject, now.discount, now.rule, solution.converged)

    # A soft policy is optimal, and so is nature's ranking of the outcomes, so their own movements
    # have no first-order effect on the value.
    value, policy = jnp.where(jnp.isfinite(solution.value), solution.value, 0), solution.policy.T
    system = equation(point).at(value).system(policy)
    fixed = problem.mdp.terminal | jnp.isinf(solution.value)
    if ends:
        fixed |= resting(system, solution.converged)

    def residual(changed: dict[int, Array]) -> Array:
        return jnp.where(fixed, 0, equation(changed).at(value).system(policy).residual(value))

    push = jax.jvp(residual, (point,), (moved,))[1]
    slope = solve_linear(system.stopped(fixed), push, solution.converged)
    anything = sum(t.sum().astype(value.dtype) for t in jax.tree.leaves((moved, others)))
    slope = jnp.where(fixed, 0, slope + nan_where(~solution.converged, anything, value))
    found: dict[str, Any] = {"value": slope}

    def greedy(changed: dict[int, Array], value: Array) -> Array:
        bellman = equation(changed)
        return bellman.greedy(bellman.q(value)).T

    if policy.ndim == 2:
        found["policy"] = jax.jvp(greedy, (point, value), (moved, slope))[1]
    if solution.history is not None:
        rows = {k: x for k, x in vars(solution.history).items() if x.dtype == value.dtype}
        found["history"] = {k: nan_where(jnp.bool_(True), anything, x) for k, x in rows.items()}
    return found


def nan_where(flag: Array, tangent: Array | int, like: Array) -> Array:
    """A tangent that is NaN where `flag` holds, and 0 elsewhere. Unused, it spoils no gradient."""

    def forward(_: Any, x: Array) -> Array:
        return jnp.where(flag, jnp.nan, jnp.zeros_like(x))

    def backward(_: Any, x: Array) -> Array:
        return jnp.where(flag & (x != 0), jnp.nan, jnp.zeros_like(x))

    spread = jnp.broadcast_to(tangent, like.shape).astype(like.dtype)
    return lax.custom_linear_solve(lambda x: x, spread, forward, backward)


def resting(system: System, active: Array) -> Array:
    """`[S]`, the states in which the chain stays forever at gamma 1. They count as terminal."""
    chain, flag = lax.stop_gradient(system.chain), active & (system.discount.complement == 0)
    return when(flag, lambda: graph.recurrent(chain, flag), jnp.zeros(chain.num_states, bool))


def solve_linear(
    system: System, b: Array, active: Array, *, transpose: bool = False, steps: Array | None = None
) -> Array:
    """`(I - gamma P)^-1 b`, or with P transposed. Differentiable, and NaN if the solve fails.

    To judge a solve takes the length of the longest episodes, which is found unless it is given.
    """
    frozen = lax.stop_gradient(system)
    steps = linear.longest_episode(frozen, active) if steps is None else lax.stop_gradient(steps)

    def solver(transposed: bool) -> Any:
        def solve(_: Any, b: Array) -> Array:
            asked = frozen._replace(rewards=b)
            solved = linear.solve(asked, active=active, steps=steps, transpose=transposed)
            return jnp.where((b == 0).all(), 0, jnp.where(solved.ok & active, solved.x, jnp.nan))

        return solve

    apply = linear.transposed(system.apply, b) if transpose else system.apply
    return lax.custom_linear_solve(apply, b, solver(transpose), solver(not transpose))
