"""`jaxdp sweep`: checking a sample of the results against the NumPy reference."""

import numpy as np

from jaxdp import MDP, Status, reference, sweep_table, to_dense
from jaxdp.cli.sweep_plan import Plan, Results
from jaxdp.models.grid import GridMDP
from jaxdp.report import start_value

SAMPLE = 16
MOST_ENTRIES = 2 * 10**7


def against_reference(plan: Plan, results: Results) -> str:
    """Solve some converged settings again, and say how far the answers differ."""
    config, first = plan.config, plan.first.mdp
    if first.num_states**2 * first.num_actions > MOST_ENTRIES:
        return "The model is too large to check against the dense NumPy reference."
    statuses = np.stack([results[f"{solver}/status"].ravel() for solver in config.solvers])
    gammas = sweep_table({}, config.values).get("gamma", config.gammas)
    # At gamma 1 the reference would need every policy that it meets to end.
    eligible = np.flatnonzero((statuses == Status.CONVERGED).all(0) & (gammas < 1))
    if not len(eligible):
        return "No setting could be checked against the NumPy reference."
    sample = np.random.default_rng(0).choice(eligible, min(SAMPLE, len(eligible)), replace=False)
    worst = max(_difference(plan, results, int(number)) for number in sample)
    return f"Largest difference from the NumPy reference on {len(sample)} settings: {worst:.1e}"


def _difference(plan: Plan, results: Results, number: int) -> float:
    config, setting = plan.config, plan.config.setting(number)
    mdp = plan.model(setting).mdp
    exact, _ = reference.policy_iteration(*_arrays(mdp), plan.gamma(setting))
    field, expected = "start_value", np.array(start_value(mdp, exact))
    if config.keep_values:
        field, expected = "value", exact
    found = [results[f"{name}/{field}"].reshape(config.size, -1)[number] for name in config.solvers]
    return float(np.abs(found - expected).max())


def _arrays(mdp: MDP) -> tuple[np.ndarray, np.ndarray]:
    """A grid is built again by the reference, so that its moves are checked too."""
    if not isinstance(mdp, GridMDP):
        return to_dense(mdp)
    cells = mdp.walls, mdp.terminal, mdp.cell_rewards
    maps = (np.asarray(x).reshape(mdp.rows, mdp.cols) for x in cells)
    return reference.gridworld(mdp.rows, mdp.cols, float(mdp.slip), *maps)
