"""The solver report: what was run, why, and how far to trust it, computed from the run itself."""

import dataclasses
import math
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdp.analysis import q_values
from jaxdp.baseline import Comparison, compare
from jaxdp.builders.arguments import check_model
from jaxdp.core.checks import MAX_STATES, Checks, Input
from jaxdp.core.solution import Solution, Status
from jaxdp.files.labelled import Labelled
from jaxdp.files.writing import printable
from jaxdp.models import capabilities
from jaxdp.models.capabilities import refuse_dead_ends
from jaxdp.solvers.optimal import GREEDY_START, choose_method, solve
from jaxdp.textbook.model import MDP

AT_GAMMA_ONE = (
    "Gamma = 1 is outside the contraction guarantee, which does not apply. The error bound rests "
    "on the episodes instead: it is the Bellman residual times their expected length, which is "
    "limited for every policy, or by the cost of a step, or else verified for the greedy policy, "
    "with a checked upper bound on V*."
)


class Section(NamedTuple):
    """A heading and its paragraphs, in plain text."""

    title: str
    paragraphs: list[str]


@dataclasses.dataclass(frozen=True)
class Report:
    """Five sections about one run. `print` it, or write its `markdown()`."""

    sections: list[Section]
    solution: Solution = dataclasses.field(repr=False)

    def __str__(self) -> str:
        def fill(paragraph: str) -> str:
            return textwrap.fill(paragraph, 96, initial_indent="   ", subsequent_indent="   ")

        return "\n\n".join(
            "\n".join([f"{number}. {title}", *map(fill, paragraphs)])
            for number, (title, paragraphs) in enumerate(self.sections, 1)
        )

    def markdown(self) -> str:
        """The report as Markdown."""
        parts = ["# Solver report"]
        for number, (title, paragraphs) in enumerate(self.sections, 1):
            escaped = (re.sub(r"[\\`*_<>\[\]|$&~]", r"\\\g<0>", text) for text in paragraphs)
            parts += [f"## {number}. {title}", *escaped]
        return "\n\n".join(parts) + "\n"


def solver_report(
    mdp: MDP | Labelled,
    gamma: float,
    solution: Solution | None = None,
    *,
    solver: Callable[..., Solution] = solve,
    tol: float | None = None,
    value: Input = None,
    q: Input = None,
    policy: Input = None,
) -> Report:
    """Explain and verify a run: the method, the start, the stop, the checks, and use as a baseline.

    Args:
        mdp: a model of at most 10^7 states, or what `load` returned.
        gamma: the discount.
        solution: the result of `solver(mdp, gamma, tol=tol)`, if that has been run already, or a
            plan from `backward_induction`.
        solver: `solve`, `value_iteration`, `policy_iteration` or `modified_policy_iteration`.
        tol: the solver's tolerance.
        value: a learner's values, to be measured as in `compare`.
        q: a learner's Q table.
        policy: a learner's policy.

    >>> report = jaxdp.solver_report(jaxdp.envs.gridworld(4, 4), 0.9)
    >>> [section.title for section in report.sections]
    ['Method', 'Start', 'Stopping rule', 'Verification', 'As a baseline']
    """
    labelled = mdp if isinstance(mdp, Labelled) else None
    model = mdp.mdp if isinstance(mdp, Labelled) else mdp
    check_model(model)
    refuse_dead_ends(model, "solver_report")
    if model.num_states > MAX_STATES:
        raise ValueError(
            f"a report takes at most {MAX_STATES:,} states, found {model.num_states:,}"
        )
    solution = solver(model, gamma, tol=tol) if solution is None else solution
    if (
        solution.value.shape[-1] != model.num_states
        or solution.gain is not None
        or solution.policy.dtype.kind != "i"
    ):
        raise ValueError(
            "solution must be a discounted, episodic or finite-horizon solution of mdp, with no "
            "temperature"
        )
    gamma = float(Checks().fraction("gamma", gamma, np.float64))
    name = getattr(solver, "func", solver).__name__.replace("_", " ")
    kind = _Run if solution.value.ndim == 1 else _Plan
    run = kind(labelled or Labelled.by_number(model), gamma, solution, name, tol)
    learner = None
    if any(x is not None for x in (value, q, policy)):
        learner = compare(model, solution, gamma, value=value, q=q, policy=policy)
    sections = [
        Section("Method", run.method()),
        Section("Start", run.start()),
        Section("Stopping rule", run.stopping()),
        Section("Verification", run.verification()),
        Section("As a baseline", run.baseline(learner)),
    ]
    return Report(sections, solution)


def _largest(errors: np.ndarray) -> float:
    return float(np.abs(errors).max(initial=0))


def start_value(mdp: MDP, value: Input) -> float:
    """`start @ value`, in which a state that is never a start may be worth `-inf`."""
    start = np.asarray(mdp.start)
    return float(start[start > 0] @ np.asarray(value)[start > 0])


class _Run:
    """The facts of one run, and the paragraphs that state them."""

    places = "states"

    def __init__(
        self, labelled: Labelled, gamma: float, solution: Solution, solver: str, tol: float | None
    ) -> None:
        self.labelled, self.mdp, self.gamma, self.solution = labelled, labelled.mdp, gamma, solution
        self.solver, self.tol, self.choice = solver, tol, choose_method(self.mdp, gamma)
        self.value, self.bound = np.asarray(solution.value), float(solution.error_bound)
        self.finite = np.isfinite(self.value)
        self.has_numbers = not np.isnan(self.value).any()
        self.first_change = _largest(np.asarray(self.mdp.reward_range()[1]))

    def sweeps_to_shrink(self, factor: float) -> int:
        """How many sweeps a contraction by gamma needs to shrink an error by this factor."""
        if self.gamma == 0 or factor <= 1:
            return 1
        return math.ceil(math.log(factor) / -math.log(self.gamma))

    def method(self) -> list[str]:
        mdp, choice = self.mdp, self.choice
        chosen = f"solve chose {choice.method}. {choice.reason}"
        if self.solver != "solve":
            chosen = f"You chose {self.solver}. solve would choose {choice.method}. {choice.reason}"
        pace = "At gamma = 1 nothing limits the number of sweeps but the length of the episodes."
        if self.gamma < 1:
            pace = (
                f"At gamma = {self.gamma:.16g}, value iteration may need "
                f"{self.sweeps_to_shrink(10):,} sweeps for each digit."
            )
        costs = (
            f"One sweep takes about {capabilities.work(mdp):,} multiply-adds, and a direct policy "
            f"evaluation about |S|^3 / 3 = {mdp.num_states**3 / 3:,.3g}. {pace}"
        )
        return [chosen, costs]

    def start(self) -> list[str]:
        if self.gamma == 1:
            return [
                "At gamma = 1 the start matters: a policy that never ends has no finite value, and "
                "a value that is too high can stick in a free cycle. So unless every policy is "
                "shown to end, the first comes from a search backwards from the ends. Sweeps start "
                "from 0 where that is sound, and otherwise from that policy's value, which is at "
                "most V*."
            ]
        starts = {"solve": self.choice.start, "policy iteration": GREEDY_START}
        first = starts.get(self.solver, "V = 0")
        distance = _largest(self.value[self.finite])
        return [
            f"The default start is {first}. V = 0 is {distance:.3g} from the answer in the sup "
            "norm. Every start leads to the same answer, since the backup is a contraction. One "
            "ten times as close (pass init) would save at most about "
            f"{self.sweeps_to_shrink(10):,} sweeps."
        ]

    def stopping(self) -> list[str]:
        solution = self.solution
        goal = "the default tolerance" if self.tol is None else f"tol = {self.tol:g}"
        rule = f"The run stops when a bound on max|V - V*|, rounding included, meets {goal}."
        taken = f"This run took {solution.iterations:,} iterations and {solution.sweeps:,} sweeps."
        if self.gamma == 1:
            theory = f"{AT_GAMMA_ONE} No number of sweeps can be predicted."
        else:
            aim = self.tol or 1e-6 * min(1, self.first_change) or 1
            predicted = self.sweeps_to_shrink(self.first_change / (1 - self.gamma) / aim)
            theory = (
                f"The contraction predicts at most {predicted:,} sweeps of value iteration "
                f"from 0 to an error of {aim:.3g}."
            )
        return [rule, f"{theory} {taken}", self._outcome()]

    def _outcome(self) -> str:
        status = Status(int(self.solution.status))
        if status == Status.CONVERGED:
            return f"Converged: the sup-norm error is at most {self.bound:.3g}."
        return f"Not converged: {status.name}, with error bound {self.bound:.3g}. {status.message}"

    def verification(self) -> list[str]:
        if not self.has_numbers:
            return ["There is no value to verify."]
        mdp, finite, policy = self.mdp, self.finite, np.asarray(self.solution.policy)
        best = np.asarray(q_values(mdp, self.value, self.gamma)).max(1)
        name = "V*" if self.solution.converged else "V"
        answer = (
            f"{name} at the start is {start_value(mdp, self.value):.10g}, "
            f"with error bound {self.bound:.3g}."
        )
        if not finite.all():
            answer += f" States worth -inf, which the bound leaves out: {(~finite).sum():,}."
        change = _largest(best[finite] - self.value[finite])
        return [
            answer,
            f"One more backup changes V by at most {change:.3g}.",
            f"The greedy policy: {self._list_actions(policy)}.",
            self._describe_evaluation(policy, self.value),
        ]

    def _describe_evaluation(self, policy: np.ndarray, value: np.ndarray) -> str:
        """What a policy or a plan earns, found without the solvers, beside its claimed value."""
        from jaxdp import independent  # noqa: PLC0415, importing jaxdp does not load SciPy

        what = "policy" if policy.ndim == 1 else "plan"
        try:
            if what == "policy":
                own = independent.evaluate(self.mdp, policy, self.gamma, guess=value)
            else:
                own = independent.evaluate_plan(self.mdp, policy, self.gamma, final=self.value[-1])
        except (ValueError, NotImplementedError) as error:
            needs = "That takes the model's transitions as a file would hold them"
            return f"That {what} could not be evaluated independently. {needs}. {error}."
        worth = np.where(np.isnan(own.value) & ~np.isfinite(value), value, own.value)
        if endless := int(np.isnan(worth).sum()):
            return (
                f"Evaluated independently, that {what} may be paid forever from {endless:,} states "
                "in which V is finite, so it does NOT confirm V."
            )
        gap = _largest(worth[np.isfinite(value)] - value[np.isfinite(value)])
        agrees = gap <= 6 * self.bound + own.error_bound < math.inf
        method = own.method + " started from V" * (own.method == "BiCGSTAB")
        return (
            f"Evaluated independently, in float64 by SciPy's {method}, that {what} is worth "
            f"{start_value(self.mdp, worth):.10g} at the start, to within {own.error_bound:.3g}. "
            f"It differs from V by at most {gap:.3g}, "
            + ("as the bounds allow." if agrees else "which the bounds do NOT confirm.")
        )

    def _list_actions(self, policy: np.ndarray) -> str:
        live = np.flatnonzero(~np.asarray(self.mdp.terminal))
        states: Sequence[Any] = self.labelled.states
        shown = [
            f"{printable(states[s])}: {printable(self.labelled.actions[policy[s]])}"
            for s in live[:16]
        ]
        if len(live) > len(shown):
            shown.append(f"and {len(live) - len(shown):,} more states")
        return ", ".join(shown)

    def baseline(self, learner: Comparison | None) -> list[str]:
        if not self.solution.converged:
            return ["This run did not converge, so do not use it as a baseline."]
        advice = (
            f"A learner's error above {self.bound:.3g} is its own. Judge its policy by regret, not "
            "by matching actions, since tied actions are equally good."
        )
        if learner is None:
            return [
                advice,
                "To measure one, pass its value, q or policy to jaxdp.solver_report or "
                "jaxdp.compare.",
            ]
        lines = [advice]
        for name, error in (("values", learner.value_error), ("Q table", learner.q_error)):
            if error is not None:
                lines.append(
                    f"The error of the learner's {name} is {float(error):.6g} in the sup norm."
                )
        regret = np.asarray(learner.regret)
        worst = printable(self.labelled.states[int(regret.argmax())])
        lines.append(
            f"The regret of its policy is {start_value(self.mdp, regret):.6g} at the start, and at "
            f"most {regret.max():.6g}, in state {worst}. It may take a worse action in "
            f"{int(learner.mistakes.sum()):,} of {learner.mistakes.size:,} {self.places}."
        )
        return lines


class _Plan(_Run):
    """The same for a finite horizon."""

    places = "states and periods"

    def method(self) -> list[str]:
        return [
            f"Backward induction over {len(self.value) - 1:,} decisions. Each is one backup of the "
            f"next period's value, and takes about {capabilities.work(self.mdp):,} multiply-adds."
        ]

    def start(self) -> list[str]:
        final = self.value[-1]
        return [
            "It starts from the value after the last decision, whose largest finite entry in size "
            f"is {_largest(final[np.isfinite(final)]):.3g}. It is given, not guessed."
        ]

    def stopping(self) -> list[str]:
        return ["It stops at the first decision, so the only error is rounding.", self._outcome()]

    def verification(self) -> list[str]:
        policy = np.asarray(self.solution.policy)
        if not self.has_numbers or not len(policy):
            return ["There is no decision to verify."]
        return [
            f"V* at the start is {start_value(self.mdp, self.value[0]):.10g}, with error bound "
            f"{self.bound:.3g}.",
            f"The first decision: {self._list_actions(policy[0])}.",
            self._describe_evaluation(policy, self.value[0]),
        ]
