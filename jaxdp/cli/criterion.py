"""What the command maximises: a discounted total, a total over a horizon, or an average."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

import jaxdp
from jaxdp import MDP, Solution
from jaxdp.average.equation import AverageBellman
from jaxdp.cli.names import Solver, spell_entry
from jaxdp.core.checks import check_count
from jaxdp.core.reductions import one_hot


class Criterion(NamedTuple):
    """The average reward has no gamma. With a horizon, gamma is 1 unless it is given."""

    gamma: Any
    horizon: int | None = None

    @classmethod
    def of(cls, gamma: Any, horizon: Any, average: bool) -> "Criterion":
        """From the command's options or a config's keys."""
        if average and (gamma is not None or horizon is not None):
            raise ValueError("the average reward takes neither a gamma nor a horizon")
        if horizon is not None:
            return cls(1.0 if gamma is None else gamma, check_count("horizon", horizon))
        if gamma is None and not average:
            raise ValueError("give a gamma, a horizon or the average reward")
        return cls(gamma)

    @property
    def is_average(self) -> bool:
        """Whether it is the reward per step."""
        return self.gamma is None

    @property
    def is_discounted(self) -> bool:
        """Whether it is the total over an unending horizon, for which there are several solvers."""
        return not self.is_average and self.horizon is None

    @property
    def method(self) -> str | None:
        """The one method that solves it, if there is no choice."""
        if self.is_discounted:
            return None
        return "policy iteration" if self.is_average else "backward induction"

    @property
    def symbol(self) -> str:
        """The name of what a state is worth."""
        return "gain" if self.is_average else "V"

    def describe(self, gamma: str | None = None) -> str:
        """In a few words, with gamma spelled so."""
        if self.is_average:
            return "average reward"
        horizon = "" if self.horizon is None else f"horizon {self.horizon:,}, "
        return f"{horizon}gamma {gamma or spell_entry(self.gamma)}"

    def refuse(self, solvers: list[Solver], **options: Any) -> None:
        """Raise if any of these, where not None, means nothing under this criterion."""
        if self.is_discounted:
            return
        name = "the average reward" if self.is_average else "a finite horizon"
        if others := [solver for solver in solvers if solver is not Solver.solve]:
            raise ValueError(f"{name} is solved by {self.method}, so {others[0]} cannot be chosen")
        known = ("tol", "max_iterations") if self.is_average else ("temperature",)
        for option, given in options.items():
            if given is not None and option not in known:
                raise ValueError(f"{name} takes no {option}")

    def solve(self, solver: Solver, mdp: MDP, **options: Any) -> Solution:
        """Call the solver. Options that are None are left out."""
        options = {name: given for name, given in options.items() if given is not None}
        if self.is_average:
            return jaxdp.average_reward(mdp, **options)
        if self.horizon is not None:
            return jaxdp.backward_induction(mdp, self.horizon, self.gamma, **options)
        return solver.function(mdp, self.gamma, **options)

    def first(self, solution: Solution) -> Solution:
        """With what each state is worth as the value, and the policy for the first decision."""
        if self.horizon is not None:
            return dataclasses.replace(solution, value=solution.value[0], policy=solution.policy[0])
        gains = solution.gains
        return solution if gains is None else dataclasses.replace(solution, value=gains)

    def optimal_actions(self, mdp: MDP, solution: Solution) -> Array:
        """`[S, A]`, the first decisions that may be optimal."""
        if self.horizon is not None:
            solution = dataclasses.replace(solution, value=solution.value[1])
        if solution.gains is None:
            return jaxdp.optimal_actions(mdp, solution, self.gamma)
        # Among the actions that keep the gain, those that are as good for the bias as the policy's.
        level = AverageBellman.of(mdp, jnp.bool_(True)).level(solution.policy, solution.gains)
        tied = level.T & jaxdp.optimal_actions(mdp, solution, 1.0)
        return tied | one_hot(solution.policy, mdp.num_actions).T


class Request(NamedTuple):
    """What `jaxdp solve` is to solve, and how."""

    model: str
    parameters: dict[str, Any]
    gamma: float | None
    horizon: int | None
    solver: Solver
    tol: float | None
    max_iterations: int | None

    @property
    def criterion(self) -> Criterion:
        """What to maximise."""
        return Criterion(self.gamma, self.horizon)
