"""`jaxdp sweep`: checking a sample of the results against the NumPy reference."""

from typing import NamedTuple

import numpy as np

from jaxdp import MDP, Status, reference, sweep_table, to_dense
from jaxdp.cli.criterion import Criterion
from jaxdp.cli.settings import spelled
from jaxdp.cli.sweep_plan import Plan, Results
from jaxdp.models.grid import GridMDP
from jaxdp.report import start_value

SAMPLE = 16
MOST_ENTRIES = 2 * 10**7
_AVERAGE_PRODUCTS = 64
"""For the average reward, the reference multiplies about this many matrices for each policy."""
_MOST_SOFT_STEPS = 100
"""Soft policy iteration is Newton's method, and ends in far fewer."""


class Exact(NamedTuple):
    """The reference's answer, and a bound on its own error."""

    value: np.ndarray
    policy: np.ndarray
    error: float


def against_reference(plan: Plan, results: Results) -> tuple[bool, str]:
    """Solve some converged settings again. Returns whether they agree, and what to say."""
    config, settings = plan.config, plan.settings
    is_small = np.zeros(settings.size, bool)
    for group, outline in zip(plan.groups, plan.outlines, strict=True):
        criterion = plan.criterion(settings[int(group.numbers[0])])
        passes = _AVERAGE_PRODUCTS if criterion.is_average else criterion.horizon or 1
        entries = len(outline.states) ** 2 * len(outline.actions)
        is_small[group.numbers] = passes * entries <= MOST_ENTRIES
    if not is_small.any():
        return True, "The model is too large to check against the dense NumPy reference."
    statuses = np.stack([results[f"{solver}/status"].ravel() for solver in config.solvers])
    gammas = sweep_table({}, settings.labels, product=settings.product).get("gamma", config.gammas)
    # At gamma 1 the reference would need every policy that it meets to end.
    is_known = (gammas < 1) | (not plan.highest.is_discounted)
    eligible = np.flatnonzero((statuses == Status.CONVERGED).all(0) & is_known & is_small)
    if not len(eligible):
        return True, "No setting could be checked against the NumPy reference."
    sample = np.random.default_rng(0).choice(eligible, min(SAMPLE, len(eligible)), replace=False)
    worst = 0.0
    for number in sorted(sample.tolist()):
        for solver, (difference, allowed) in _differences(plan, results, number).items():
            if not difference <= allowed:
                return False, (
                    f"FAILED: at {spelled(settings[number])}, {solver} differs from the NumPy "
                    f"reference by {difference:.1e}, but the error bounds allow {allowed:.1e}. Do "
                    "not use these results. The model must depend only on its parameters, and be "
                    "the same whether or not they are traced. Pass --overwrite to solve again."
                )
            worst = max(worst, difference)
    return (
        True,
        f"Largest difference from the NumPy reference on {len(sample)} settings: {worst:.1e}",
    )


def _differences(plan: Plan, results: Results, number: int) -> dict[str, tuple[float, float]]:
    """For each solver, its difference from the reference and the most that the bounds allow."""
    config, setting = plan.config, plan.settings[number]
    mdp, place = plan.model(setting).mdp, np.unravel_index(number, plan.settings.shape)
    first = None
    if config.keep_values and not plan.is_soft:  # From a right policy, one linear solve is enough.
        first = results[f"{config.solvers[0]}/policy"][place][: mdp.num_states]
    exact = solve_exactly(mdp, plan.criterion(setting), plan.temperature(setting), first)
    field, expected, error = "value", exact.value, exact.error
    if not config.keep_values:
        field, expected = "start_value", np.array([start_value(mdp, exact.value)])
        error += mdp.num_states * np.finfo(mdp.dtype).eps * np.abs(exact.value).max()
    return {
        solver: (
            np.abs(np.ravel(results[f"{solver}/{field}"][place])[: len(expected)] - expected).max(),
            results[f"{solver}/error_bound"][place] + error,
        )
        for solver in config.solvers
    }


def solve_exactly(
    mdp: MDP,
    criterion: Criterion,
    temperature: float | None = None,
    first: np.ndarray | None = None,
) -> Exact:
    """The reference's answer, from the policy `first`. An unending horizon needs gamma below 1."""
    transitions, rewards = (np.asarray(x, np.float64) for x in _arrays(mdp))
    gamma, horizon = criterion
    if first is not None and not np.isfinite(rewards[np.arange(len(first)), first]).all():
        first = None

    def rounding(value: np.ndarray) -> float:
        # Each term of an expectation is rounded once when it is stored, and once when it is added.
        terms = 2 * np.count_nonzero(transitions, axis=2).max() + mdp.num_actions + 4
        size = np.abs(rewards[np.isfinite(rewards)]).max() + np.abs(value).max()
        return float(terms * np.finfo(mdp.dtype).eps * (size + (temperature or 0)))

    if criterion.is_average:
        gains, bias, policy = reference.average_reward(transitions, rewards, first)
        margin = reference.AVERAGE_MARGIN / np.finfo(float).eps
        return Exact(gains, policy, margin * rounding(bias))
    if horizon is not None:
        values = reference.backward_induction(
            transitions, rewards, horizon, gamma, temperature=temperature
        )
        policy = reference.greedy(reference.q_values(transitions, rewards, values[1], gamma))
        return Exact(values[0], policy, horizon * rounding(values))
    if temperature is None:
        value, policy = reference.policy_iteration(transitions, rewards, gamma, first)
        best = reference.q_values(transitions, rewards, value, gamma).max(1)
    else:
        value, policy, best = _solve_soft(transitions, rewards, gamma, temperature, mdp.terminal)
    residual = np.abs(best - value).max() + rounding(value)
    return Exact(value, policy, float(residual / (1 - gamma)))


def _solve_soft(
    transitions: np.ndarray,
    rewards: np.ndarray,
    gamma: float,
    temperature: float,
    terminal: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The soft value, its policy, and its backup."""
    is_live = ~np.asarray(terminal)
    value = improved = np.zeros(len(rewards))
    for step in range(_MOST_SOFT_STEPS):
        if (
            step > 1 and improved.sum() <= value.sum()
        ):  # From the first policy on, values only rise.
            break
        value = improved
        logits = reference.q_values(transitions, rewards, value, gamma) / temperature
        shifted = logits - logits.max(1, keepdims=True)
        log_total = np.log(np.exp(shifted).sum(1))
        log_policy = np.where(np.isfinite(shifted), shifted - log_total[:, None], 0)
        policy = np.where(np.isfinite(shifted), np.exp(log_policy), 0)
        backup = is_live * temperature * (logits.max(1) + log_total)
        paid = is_live[:, None] * np.where(policy > 0, rewards - temperature * log_policy, 0)
        improved = reference.evaluate_policy(transitions, paid, policy, gamma)
    return value, policy, backup


def _arrays(mdp: MDP) -> tuple[np.ndarray, np.ndarray]:
    """A grid is built again by the reference, so that its moves are checked too."""
    if not isinstance(mdp, GridMDP):
        return to_dense(mdp)
    cells = mdp.walls, mdp.terminal, mdp.cell_rewards
    maps = (np.asarray(x).reshape(mdp.rows, mdp.cols) for x in cells)
    return reference.gridworld(mdp.rows, mdp.cols, float(mdp.slip), *maps)
