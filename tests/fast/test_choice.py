"""`choose_method` says what `solve` runs."""

import numpy as np
import pytest

import jaxdp
from jaxdp.solvers import iterating


def acyclic(seed, size=4096):
    rng, states = np.random.default_rng(seed), np.arange(size)[:, None, None]
    successors = (states * rng.random((size, 2, 2))).astype(int)
    return jaxdp.sparse_mdp(
        successors, np.full((size, 2, 2), 0.5), -1.0, terminal=np.arange(size) == 0
    )


@pytest.mark.parametrize(
    ("build", "name", "algorithm"),
    [
        (lambda: jaxdp.envs.gridworld(8, 8), "policy iteration", "PolicyIteration"),
        (lambda: jaxdp.envs.gridworld(9, 9), "in-place value iteration", "Relaxation"),
        (lambda: jaxdp.envs.forest(100), "adaptive policy iteration", "Adaptive"),
        (lambda: acyclic(0), "value iteration by components", "ByComponents"),
    ],
)
@pytest.mark.usefixtures("on_cpu")
def test_the_named_method_is_the_one_that_runs(build, name, algorithm, monkeypatch):
    def spy(_branches, method, *_):
        raise LookupError(type(method.algorithm).__name__)

    monkeypatch.setattr(iterating, "iterate", spy)
    assert jaxdp.choose_method(build(), 0.9).method == name
    with pytest.raises(LookupError, match=f"^{algorithm}$"):
        jaxdp.solve(build(), 0.9)


def test_acyclic_models_of_one_shape_share_a_program(compilations):
    jaxdp.solve(acyclic(0), 0.9)
    compilations.clear()
    assert all(jaxdp.solve(acyclic(seed), 0.9).converged for seed in range(1, 20))
    assert not compilations
