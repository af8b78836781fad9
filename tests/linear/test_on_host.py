"""Each way to eliminate on the host, on a system that only it can solve."""

import math
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jaxdp.linear.on_host import factors, reduction, solver
from jaxdp.models import capabilities
from tests.linear import examples


@pytest.fixture(autouse=True)
def _no_kept_factors():
    solver.forget()


def solve(system, b=None, *, transpose=False, effort=math.inf):
    inputs = capabilities.entries(system.chain), system.discount.gamma, system.leak
    b = system.rewards if b is None else b
    with np.errstate(all="ignore"):
        return solver.solve(*jax.tree.map(np.asarray, (*inputs, b, transpose, effort)))[:2]


def test_refinement_takes_lu_to_the_rounding_of_each_state(monkeypatch):
    monkeypatch.setattr(reduction, "reduce", lambda _: None)
    walk, steps = examples.drifting(1000, 0.506)
    assert 1e12 < steps.max() < 1e15
    x, ok = solve(walk)
    assert ok
    np.testing.assert_allclose(x, steps, rtol=1e-13)


@pytest.mark.parametrize("transpose", [False, True])
def test_episodes_beyond_any_pivot_are_solved_without_subtracting(transpose):
    walk, steps = examples.drifting(500, 0.75)
    assert steps.max() > 1e230
    x, ok = solve(walk, 1.0 * (np.arange(500) == 7) if transpose else None, transpose=transpose)
    assert ok
    # The visits from a state add up to its steps.
    np.testing.assert_allclose(
        x[1:].sum() if transpose else x, steps[7] if transpose else steps, 1e-12
    )


def test_refinement_takes_transposed_lu_to_the_rounding_of_each_state(monkeypatch):
    monkeypatch.setattr(reduction, "reduce", lambda _: None)
    walk, steps = examples.drifting(1000, 0.506)
    x, ok = solve(walk, 1.0 * (np.arange(1000) == 7), transpose=True)
    assert ok
    assert x[1:].sum() == pytest.approx(steps[7], rel=1e-13)


def test_factors_are_freed_by_the_thread_that_made_them(monkeypatch):
    splu, same_thread = factors.linalg.splu, queue.SimpleQueue()

    class Watched:
        def __init__(self, *arguments, **options):
            self.solve, self.maker = splu(*arguments, **options).solve, threading.current_thread()

        def __del__(self):
            same_thread.put(threading.current_thread() is self.maker)

    monkeypatch.setattr(factors.linalg, "splu", Watched)
    ring = jax.device_get(examples.ring(1200)[0])
    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(solve, ring).result()[1]
    assert same_thread.empty()
    solver.forget()
    assert same_thread.get(timeout=30)


def test_a_random_graph_is_declined_unless_there_are_effort_and_memory(monkeypatch):
    system = examples.scattered(1200, 1e-5)
    assert not solve(system, effort=2e6)[1]
    assert solve(system)[1]
    solver.forget()
    monkeypatch.setattr(factors, "MOST_ENTRIES", 10**4)
    monkeypatch.setattr(reduction, "_MOST_MOVES", 10**4)
    assert not solve(system)[1]


def test_a_wide_acyclic_graph_and_a_ring_with_a_hub_are_cheap():
    rng, state = np.random.default_rng(0), np.arange(1200)[:, None]
    downward = (rng.random((1200, 4)) * state).astype(int)
    for successors in (downward, (state + 1) % 1200 * [1, 1, 1, 0]):
        x, ok = solve(examples.system(successors, 0.25, np.ones(1200), 1e-9), effort=2e4)
        assert ok
        np.testing.assert_allclose(x, 1e9, rtol=1e-14)


def test_a_singular_system_is_declined():
    assert not solve(examples.scattered(1200, 0.0))[1]


def test_factors_serve_again_only_for_an_equal_matrix(monkeypatch):
    calls, factorise = [], factors.factorise
    monkeypatch.setattr(factors, "factorise", lambda *a: calls.append(1) or factorise(*a))
    for complement, transpose in ((1e-9, False), (1e-9, True), (2e-9, False)):
        system, value = examples.ring(1200, complement)
        x, _ = solve(system, transpose=transpose)
        np.testing.assert_allclose(x, np.roll(value[::-1], 1) if transpose else value, rtol=1e-13)
    assert len(calls) == 2
