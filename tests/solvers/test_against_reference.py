"""Every solver on every kind of model."""

import functools
import itertools

import chex
import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import reference
from tests.examples import KINDS, Knobs, arrays, build, some_policy

SOLVERS = {
    "jacobi": jaxdp.value_iteration,
    "gauss_seidel": functools.partial(jaxdp.value_iteration, update="gauss_seidel"),
    "policy": jaxdp.policy_iteration,
    "modified": jaxdp.modified_policy_iteration,
    "evaluate": None,
}
GAMMAS, MIXES = (0.0, 0.7, 0.95), (0.0, 0.2, 0.5)
CASES = list(itertools.product(SOLVERS, KINDS, (np.float64, np.float32)))


def run(solver, kind, dtype, gamma, mix):
    mdp = build(kind, Knobs(mix), dtype)
    if solver == "evaluate":
        return jaxdp.evaluate_policy(mdp, some_policy(kind), gamma, max_gamma=0.95)
    return SOLVERS[solver](mdp, gamma, max_gamma=0.95)


def check(solution, solver, kind, dtype, gamma, mix):
    problem = arrays(kind, Knobs(mix))
    value, policy = reference.policy_iteration(*problem, gamma)
    if solver == "evaluate":
        value = reference.evaluate_policy(*problem, some_policy(kind), gamma)
    else:
        chex.assert_trees_all_equal(np.asarray(solution.policy, int), policy)
    assert solution.converged
    chex.assert_type(solution.value, dtype)
    # In float32 the model itself is rounded, which the bound does not cover.
    chex.assert_trees_all_close(
        np.asarray(solution.value, float), value, rtol=0, atol=1e-6 if dtype == np.float64 else 1e-4
    )
    assert solution.value[-1] == 0


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("solver", "kind", "dtype"), CASES)
def test_eager(solver, kind, dtype):
    for gamma, mix in zip(GAMMAS, MIXES, strict=True):
        check(run(solver, kind, dtype, gamma, mix), solver, kind, dtype, gamma, mix)


@pytest.mark.one_in(11)
@pytest.mark.parametrize(("solver", "kind", "dtype"), CASES)
def test_under_jit_and_vmap(solver, kind, dtype):
    lanes = jax.jit(jax.vmap(functools.partial(run, solver, kind, dtype)))(
        dtype(GAMMAS), dtype(MIXES)
    )
    for lane, (gamma, mix) in enumerate(zip(GAMMAS, MIXES, strict=True)):
        check(
            jax.tree.map(lambda x, lane=lane: np.asarray(x)[lane], lanes),
            solver,
            kind,
            dtype,
            gamma,
            mix,
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.one_in(3)
def test_gamma_one(kind):
    value, _ = reference.value_iteration(*arrays(kind), 1.0)
    chex.assert_trees_all_close(jaxdp.solve(build(kind), 1.0).value, value, atol=1e-9)


class QValues(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_match_the_reference_on_every_kind(self):
        for kind in KINDS:
            value, _ = reference.policy_iteration(*arrays(kind), 0.9)
            found = self.variant(jaxdp.q_values)(build(kind), value, 0.9)
            chex.assert_trees_all_close(
                found, reference.q_values(*arrays(kind), value, 0.9), atol=1e-12
            )
            chex.assert_trees_all_close(jaxdp.to_dense(build(kind)), arrays(kind), atol=1e-12)
