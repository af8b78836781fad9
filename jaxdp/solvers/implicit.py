"""`textbook.gradient` for a whole solution, and the differentiable linear solve that it needs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.control import when
from jaxdp.core.solution import Solution
from jaxdp.episodes import graph
from jaxdp.fast.equation import longest_episode, solve_system
from jaxdp.linear.system import Operator, stop_at, transposed
from jaxdp.solvers.harness import Point
from jaxdp.solvers.problem import Problem
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.chain import System
from jaxdp.textbook.gradient import differentiate_value
from jaxdp.unstable import on_demand
from jaxdp.unstable.on_demand import Branches


def differentiate(
    solution: Solution,
    problem_at: Callable[[Point], Problem],
    point: Point,
    direction: Point,
    may_be_one: bool,
) -> dict[str, Array]:
    """How fast the value changes, and a soft policy with it. See `harness.Criterion`."""
    value, policy = jnp.where(jnp.isfinite(solution.value), solution.value, 0), solution.policy.T

    def equation(point: Point) -> Bellman:
        problem = problem_at(point)
        parts = problem.subject, problem.discount, problem.rule
        return Bellman(*parts, solution.converged, problem.most_steps)

    def solve(system: System) -> Array:
        # These states keep their value of 0, or of infinity, whatever the inputs do.
        fixed = system.chain.terminal | jnp.isinf(solution.value)
        # Below gamma 1 the matrix is left as the solver had it, so XLA can factor it once for both.
        if may_be_one:
            fixed |= resting(system, solution.converged)
            system = stop_at(system, fixed)
        push = jnp.where(fixed, 0, system.rewards)
        steps = None if may_be_one else equation(point).horizon
        slope = solve_linear(system, push, solution.converged, steps=steps)
        return jnp.where(fixed, 0, slope)

    slope = differentiate_value(equation, point, direction, value, policy, solve)
    if policy.ndim == 1:
        return {"value": slope}

    def soft_policy(point: Point, value: Array) -> Array:
        bellman = equation(point)
        return bellman.greedy(bellman.q(value)).T

    return {"value": slope, "policy": jax.jvp(soft_policy, (point, value), (direction, slope))[1]}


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
    frozen, steps = lax.stop_gradient((system._replace(rewards=jnp.zeros_like(b)), steps))
    vector = jax.ShapeDtypeStruct(b.shape, b.dtype)

    def run(program: Callable[..., Array], like: Any, *arguments: Any) -> Array:
        # As a program of its own, a solve runs in tiles under `vmap`, as the solvers do.
        return on_demand.call(program, arguments, like, vector.size * vector.dtype.itemsize)

    if steps is None:
        steps = run(_longest_episode, vector.update(shape=()), frozen, active)

    def solver(program: Callable[..., Array]) -> Callable[[Any, Array], Array]:
        return lambda _, b: run(program, vector, frozen._replace(rewards=b), active, steps)

    apply: Operator = system.apply
    solvers = (solver(_solve_forward), solver(_solve_transposed))
    if transpose:
        apply, solvers = transposed(apply, b), solvers[::-1]
    return lax.custom_linear_solve(apply, b, *solvers)


def _longest_episode(_: Branches, system: System, active: Array) -> Array:
    return longest_episode(system, active)


def _solve_forward(
    _: Branches, system: System, active: Array, steps: Array, transpose: bool = False
) -> Array:
    solved = solve_system(system, active=active, steps=steps, transpose=transpose)
    x = jnp.where(solved.ok & active, solved.x, jnp.nan)
    return jnp.where((system.rewards == 0).all(), 0, x)


def _solve_transposed(branches: Branches, system: System, active: Array, steps: Array) -> Array:
    return _solve_forward(branches, system, active, steps, transpose=True)
