"""The random audit, and proof that it notices each kind of fault."""

import dataclasses
import math

import numpy as np
import pytest

from jaxdp import Status
from tests.contracts import harness, oracle
from tests.contracts.audit import Run, audit
from tests.contracts.harness import END, small

QUICK = [
    Run("optimal", "float64", "policy"),
    Run("optimal", "float32", "jacobi"),
    Run("evaluation", "float32", "linear"),
    Run("soft", "float64", "policy"),
    Run("finite", "float64", "induction"),
    Run("average", "float64", "average"),
]
SLOW = [
    Run("optimal", "float64", "jacobi", "warm"),
    Run("optimal", "float64", "modified", "warm_tol"),
    Run("optimal", "float64", "gauss_seidel"),
    Run("optimal", "float32", "adaptive", "warm"),
    Run("optimal", "float32", "policy", "tol", "vmap"),
    Run("optimal", "float64", "policy", "cold", "eager"),
    Run("optimal", "float64", "jacobi", "cold", "sweep"),
    Run("evaluation", "float64", "jacobi", "tol"),
    Run("soft", "float32", "jacobi"),
    Run("finite", "float32", "induction"),
    Run("soft_finite", "float32", "induction"),
    Run("average", "float32", "average"),
    Run("states_200", "float32", "policy"),
    Run("optimal", "float32", "policy", "cold", "brief"),
    Run("states_200", "float32", "policy", "cold", "brief"),
    Run("states_1040", "float64", "adaptive"),
]


@pytest.mark.parametrize(
    "run", QUICK + [pytest.param(run, marks=pytest.mark.exhaustive) for run in SLOW], ids=str
)
@pytest.mark.one_in(2)
def test_random_models(run):
    statuses, faults = audit(run, 200)
    assert not faults
    assert statuses["CONVERGED"]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"value": np.array([-1e15, -1.00001, 0, 0])}, "false convergence: value"),
        ({"policy": np.array([0, 1, 0, 0])}, "false convergence: policy"),
        ({"value": np.array([-1e15 + 8, -1, 0, 0]), "error_bound": 7.0}, "false bound"),
        ({"status": Status.PRECISION_LIMIT, "error_bound": math.inf}, "needless PRECISION_LIMIT"),
        ({"status": Status.MAX_ITERATIONS}, "needless MAX_ITERATIONS"),
        ({"status": Status.CANCELLING_CYCLE, "error_bound": math.inf}, "needless CANCELLING_CYCLE"),
        ({"status": Status.UNBOUNDED, "error_bound": math.inf}, "wrong unbounded states"),
        ({"status": Status.INVALID_INPUT}, "wrong status"),
    ],
)
def test_the_oracle_notices(change, kind):
    lists = small([(-1e15, {END: 1})], [(-1, {END: 1}), (-1.01, {END: 1})], [])
    truth, solution = oracle.Optimal(lists, 1), harness.run("policy", lists, 1)
    assert not oracle.faults(truth, solution)
    change = change | {"converged": "status" not in change}
    assert list(oracle.faults(truth, dataclasses.replace(solution, **change))) == [kind]
