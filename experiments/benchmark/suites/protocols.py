"""Protocols at gamma 1, against Storm. Needs stormpy, and a folder with the `.jani` files.

The models and their values are from the Quantitative Verification Benchmark Set (Hartmanns, Klauck,
Parker, Quatmann and Ruijters, 2019), at github.com/ahartmanns/qcomp.
"""

import importlib
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxdp
from experiments.benchmark.suites import Figures, Runs, once, peak, warm
from experiments.benchmark.versus import seconds
from jaxdp.models.episode_length import as_finite
from jaxdp.models.ordered import with_order

PUBLISHED_DIGITS = 1e-12
"""The published values are rounded to about this share."""


class Instance(NamedTuple):
    """A property of a model with its constants, and the published answer."""

    file: str
    constants: str
    name: str
    value: float


_GATHERED = "B=200,GOLD_TO_COLLECT=15,GEM_TO_COLLECT=15"
INSTANCES = {
    "consensus-2": Instance("consensus.2", "K=16", "steps_min", 3072),
    "consensus-4": Instance("consensus.4", "K=4", "disagree", 0.15607306398806395),
    "csma": Instance("csma.3-2", "", "time_max", 105.21135384074029),
    "eajs": Instance("eajs.3", "energy_capacity=150,B=7", "ExpUtil", 6.007519407845207),
    "resources": Instance("resource-gathering", _GATHERED, "expsteps", 193.88888888888889),
    "wlan-2": Instance("wlan.2", "COL=0", "num_collisions", 1.2014594670294494),
    "wlan-4": Instance("wlan.4", "COL=0", "time_max", 3883.4978474255736),
    "zeroconf": Instance("zeroconf", "N=1000,K=2,reset=false", "correct_max", 0.001060796942774321),
}


def _as_mdp(stormpy: Any, model: Any, formula: Any) -> tuple[jaxdp.MDP, int]:
    """The model whose total reward, times the sign, answers the formula."""
    matrix, size = model.transition_matrix, model.nr_states

    def states_where(condition: Any) -> np.ndarray:
        found = stormpy.model_checking(model, condition).get_truth_values_vector()
        return np.isin(np.arange(size), list(found))

    path, text = formula.subformula, str(formula)
    if hasattr(path, "right_subformula"):
        goal, may_go_on = map(states_where, (path.right_subformula, path.left_subformula))
    else:
        goal, may_go_on = states_where(path.subformula), np.ones(size, bool)

    first_rows = np.array([matrix.get_row_group_start(s) for s in range(size)])
    listed = [(r, e.column, e.value) for r in range(matrix.nr_rows) for e in matrix.get_row(r)]
    row, successor, chance = map(np.array, zip(*listed, strict=True))
    state = np.searchsorted(first_rows, row, "right") - 1
    reward = goal[successor].astype(float) if text.startswith("P") else np.ones(len(row))
    if text.startswith("R"):
        paid = model.reward_models[formula.reward_name]
        reward = np.array(paid.state_rewards)[state] if paid.has_state_rewards else 0 * reward
        reward += np.array(paid.state_action_rewards)[row] if paid.has_state_action_rewards else 0
    sign = -1 if "min" in text.partition("=?")[0].rpartition("}")[-1] else 1
    columns = state, row - first_rows[state], successor, chance, sign * reward
    kept = (column[(may_go_on & ~goal)[state]] for column in columns)
    return jaxdp.from_transitions(*kept, num_states=size, start=model.initial_states[0]), sign


def compare(folder: Path, name: str) -> Figures:
    """One instance. Ordering the model and bounding its episodes are done once, and timed apart."""
    stormpy, instance = importlib.import_module("stormpy"), INSTANCES[name]
    jani, properties = stormpy.parse_jani_model(str(folder / f"{instance.file}.jani"))
    asked = [each for each in properties if each.get_name() == instance.name]
    jani, asked = stormpy.instantiate_constants(jani, instance.constants, asked)
    model, formula = stormpy.build_model(jani, asked), asked[0].get_raw_formula()
    mdp, sign = _as_mdp(stormpy, model, formula)

    settings = stormpy.environments.default(model)
    theirs = warm(lambda: stormpy.model_checking(model, formula, environment=settings) is None)
    importlib.import_module("scipy.sparse.csgraph")
    ordering = once(lambda: (with_order(mdp), as_finite(mdp)))[0]
    first, solution = once(partial(jaxdp.solve, mdp, 1.0))
    own = warm(partial(jaxdp.solve, mdp, 1.0))
    error = abs(sign * float(mdp.start @ solution.value) - instance.value)
    assert solution.converged
    assert error <= solution.error_bound + PUBLISHED_DIGITS * instance.value
    return {
        name: f"{seconds(own)}, Storm {seconds(theirs)}: {theirs / own:.2f}x; ordering "
        f"{seconds(ordering)}; first call {seconds(first)}; error {error:.0e}, bound "
        f"{solution.error_bound:.0e}; {peak()}"
    }


def runs(folder: Path | None) -> Runs:
    """Every instance."""
    if folder is None or not folder.is_dir():
        raise SystemExit("name a folder with the .jani files of the benchmark set")
    return [partial(compare, folder, name) for name in INSTANCES]
