"""Holds the solvers to contracts 1 to 4 on random models. `oracle` says what counts as a fault.

`python -m tests.contracts.audit 1000` audits that many small models for each criterion, precision,
solver and kind of call, and prints the counts. Further words choose among those: `soft float32`.
"""

import collections
import functools
import itertools
import sys
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from tests.contracts import oracle, random_models
from tests.contracts.harness import SOLVERS, build

GAMMAS = [0.0, 0.3, 0.5, 0.9, 0.9, 0.99, 0.99, 0.999, 0.9999, 1 - 1e-9]
HORIZON, BRIEF = 6, 0.995
SWEEPING = ("jacobi", "gauss_seidel", "modified")
LARGE = {"states_100": 100, "states_200": 200, "states_1040": 1040}
"""One size for each linear solver: elimination, iteration with a rescue, and iteration."""
SMALL_FOR_EACH_LARGE = 100
SLOW_FOR_EACH_RUN = 50
"""A sweeping solver takes a million sweeps on a slow model, so only one in this many is run."""
CRITERIA = {
    "optimal": tuple(SOLVERS),
    "evaluation": ("linear", "jacobi", "gauss_seidel"),
    "soft": ("jacobi", "policy", "modified", "adaptive"),
    "finite": ("induction",),
    "soft_finite": ("induction",),
    "average": ("average",),
    **dict.fromkeys(LARGE, ("policy", "adaptive", "jacobi")),
}
STARTS = {"cold": (), "warm": ("init",), "tol": ("tol",), "warm_tol": ("init", "tol")}


class Case(NamedTuple):
    seed: int
    arguments: dict
    options: dict
    truth: Any


class Run(NamedTuple):
    """One way to call one solver. `how` is jit, vmap, eager, sweep or brief.

    That last is `jit` with the promise of a brief horizon, under which other methods are chosen.
    """

    criterion: str
    precision: str
    solver: str
    start: str = "cold"
    how: str = "jit"

    def __str__(self):
        return "-".join(self)


@functools.cache
def case(criterion, precision, seed):
    """A call and its answer. Gamma is a float64 in both precisions, and counts as such."""
    rng, dtype = np.random.default_rng(seed), np.dtype(precision).type
    if criterion in LARGE:
        lists = random_models.large(rng, dtype, LARGE[criterion])
        gamma = rng.choice([0.9, 0.99, 0.9999, 1.0])
    else:
        lists = random_models.small(rng, dtype, may_end=criterion != "average")
        gamma = rng.choice(GAMMAS + [1.0] * (0 if criterion == "soft" else 5))
    arguments, states = {"lists": lists, "gamma": gamma}, len(lists.terminal)
    if criterion.startswith("soft"):
        arguments["temperature"] = dtype(rng.choice([1e-3, 0.1, 1, 30]))
    if criterion == "evaluation":
        weights = rng.choice([0, 0, 1, 3], lists.action_mask.shape) * lists.action_mask
        weights[np.arange(states), lists.action_mask.argmax(1)] += weights.sum(1) == 0
        arguments["policy"] = (weights / weights.sum(1, keepdims=True)).astype(dtype)
    if criterion.endswith("finite"):
        arguments["final_value"] = rng.choice([0, 0, 0, 1, -2.5, -1e12], states).astype(dtype)
        truth = oracle.Finite(**arguments, horizon=HORIZON)
    elif criterion == "average":
        truth = oracle.Average(lists)
    else:
        truth = (oracle.Soft if criterion == "soft" else oracle.Optimal)(**arguments)
    value = np.nan_to_num(np.array(truth.value[:states], float), posinf=0, neginf=0)
    spread, offset = rng.choice([0, 1e-6, 1e-2, 1]), rng.choice([0, 0, 1, 100])
    init = value * (1 + spread * rng.normal(size=states)) + offset * rng.normal(size=states)
    tol = rng.choice([1e-2, 1e-5, 1e-9]) * rng.choice([1, max(abs(value).max(), 1e-9)])
    return Case(seed, arguments, {"init": init.astype(dtype), "tol": dtype(tol)}, truth)


def _call(criterion, solver, arguments, max_gamma=None):
    options = arguments | ({} if max_gamma is None else {"max_gamma": max_gamma})
    mdp, gamma = build(options.pop("lists")), options.pop("gamma")
    if criterion == "evaluation":
        return jaxdp.evaluate_policy(mdp, options.pop("policy"), gamma, method=solver, **options)
    if criterion == "average":
        return jaxdp.average_reward(mdp, **options)
    if solver == "induction":
        return jaxdp.backward_induction(mdp, HORIZON, gamma, **options)
    return SOLVERS[solver](mdp, gamma, **options)


_jitted = jax.jit(_call, static_argnums=(0, 1, 3))


def _solutions(run, calls):
    solve = functools.partial(_call, run.criterion, run.solver)
    if run.how in ("jit", "brief"):
        promise = BRIEF if run.how == "brief" else None
        return [jax.device_get(_jitted(run.criterion, run.solver, x, promise)) for x in calls]
    if run.how == "eager":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jaxdp.ConvergenceWarning)
            return [jax.device_get(solve(call)) for call in calls]
    stacked = jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *calls)
    if run.how == "vmap":
        batch = jax.jit(jax.vmap(solve))(stacked)
    else:
        axes = {"index": np.arange(len(calls))}
        batch = jaxdp.sweep(lambda index: solve(jax.tree.map(lambda x: x[index], stacked)), axes)
    batch = jax.device_get(batch)
    return [jax.tree.map(lambda x, i=i: x[i], batch) for i in range(len(calls))]


def audit(run, count):
    """The count of each status, and `{kind of fault: [seed and details]}`."""
    if run.criterion in LARGE:
        count = -(-count // SMALL_FOR_EACH_LARGE)
    cases = [case(run.criterion, run.precision, seed) for seed in range(count)]
    is_sweeping = run.solver in SWEEPING
    if is_sweeping:
        cases = [c for c in cases if c.seed % SLOW_FOR_EACH_RUN == 1 or not c.truth.is_slow]
    if run.how == "eager":  # There, a model with no end raises.
        cases = [c for c in cases if c.truth.has_end]
    if run.how == "brief":
        cases = [c for c in cases if c.arguments["gamma"] <= BRIEF]
    calls = [c.arguments | {name: c.options[name] for name in STARTS[run.start]} for c in cases]
    statuses, faults = collections.Counter(), collections.defaultdict(list)
    for one, call, solution in zip(cases, calls, _solutions(run, calls), strict=True):
        statuses[jaxdp.Status(int(solution.status)).name] += 1
        found = oracle.faults(one.truth, solution, call.get("tol"), is_sweeping=is_sweeping)
        for kind, details in found.items():
            faults[kind].append(f"seed {one.seed}, gamma {call['gamma']}: {details}")
    return statuses, dict(faults)


def runs():
    """Every solver and start under `jit`, and a sample of the calls that compile other branches."""
    for (criterion, solvers), precision in itertools.product(CRITERIA.items(), oracle.ACCURACY):
        starts = ["cold"] if criterion.endswith("finite") else STARTS
        for solver, start in itertools.product(solvers, starts):
            yield Run(criterion, precision, solver, start)
        for solver, how in itertools.product(solvers[:2], ("eager", "vmap", "sweep")):
            yield Run(criterion, precision, solver, "cold", how)
        if criterion != "average" and not criterion.endswith("finite"):
            yield from (Run(criterion, precision, solver, "cold", "brief") for solver in solvers)


def main(count, words):
    """Words of one kind are alternatives, and words of different kinds must all match."""
    jax.config.update("jax_enable_x64", True)
    chosen = list(runs())
    for field, known in enumerate(zip(*chosen, strict=True)):
        if wanted := set(words) & set(known):
            chosen = [run for run in chosen if run[field] in wanted]
    total = 0
    for run in chosen:
        statuses, faults = audit(run, count)
        print(run, dict(statuses), flush=True)
        for kind, found in faults.items():
            total += len(found)
            print(f"    {len(found)} x {kind}", *found[:3], sep="\n        ", flush=True)
        jax.clear_caches()
    print(f"{total} faults")
    return int(total > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
