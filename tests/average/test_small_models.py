"""The average reward on small models of one shape, against rational arithmetic."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import Status
from tests import exact
from tests.average import exact_gains
from tests.contracts import random_models
from tests.contracts.harness import END, A, S, build, small

ACCURACY = {np.float64: 1e-6, np.float32: 1e-3}
ORACLE_ERROR = 1e-50


@jax.jit
def _traced(lists, options):
    return jaxdp.average_reward(build(lists), **options)


def run(lists, **options):
    return jax.device_get(_traced(lists, options))


def audit(lists, solution):
    """Hold a solution to contracts 1 and 2."""
    table = exact.rows_of(lists)
    best = exact_gains.best_gains(table)
    assert exact.distance(solution.gains, best) <= float(solution.error_bound) + ORACLE_ERROR
    if solution.converged:
        earned = exact_gains.policy_gains(table, solution.policy)
        own = exact_gains.policy_gains(table, solution.policy, abs)
        unit = min(1, abs(lists.rewards).max(), max(map(abs, best)))
        for s in range(S):
            allowed = ACCURACY[lists.rewards.dtype.type] * max(own[s], unit) + ORACLE_ERROR
            assert abs(float(solution.gains[s]) - best[s]) <= allowed
            assert best[s] - earned[s] <= allowed


@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.exhaustive)]
)
def test_awkward_models_converge_to_the_exact_gains(dtype):
    unconverged = []

    def check(lists, _):
        solution = run(lists)
        audit(lists, solution)
        if not solution.converged:
            unconverged.append(lists)

    random_models.for_models(dtype, 200, check)
    assert not unconverged


def test_a_periodic_chain_has_its_gain_and_its_bias():
    solution = run(small([(3, {1: 1})], [(0, {2: 1})], [(0, {0: 1})]))
    assert solution.converged
    assert abs(solution.gain - 1) <= solution.error_bound <= 1e-6
    np.testing.assert_allclose(solution.value, [1, -1, 0, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("states", "gains"),
    [
        (([(1, {0: 1})], [(2, {2: 1})], [(0, {1: 1})]), [1, 1, 1, 1]),
        (([(-1, {0: 0.5, END: 0.5})], []), [0, 0, 0, 0]),
        (([(2, {0: 1}), (9, {END: 1})], [(0, {0: 1})]), [2, 2, 2, 2]),
        (([(1, {0: 1})], [(1.001, {1: 1})]), [1, 1.001, 1.001, 1.001]),
        (([(1, {0: 1}), (0, {1: 1})], []), [1, 0, 0, 0]),
        (([(-1, {0: 1})], [(-5, {END: 1})]), [-1, 0, 0, 0]),
        (([(7, {1: 0.25, 2: 0.75}), (0, {0: 1})], [(4, {1: 1})], [(0, {2: 1})]), [1, 4, 0, 0]),
        (([(1, {0: 1}), (0, {0: 1 - 1e-12, 1: 1e-12})], [(2, {1: 1})]), [2, 2, 2, 2]),
    ],
)
def test_each_state_has_its_own_gain(states, gains):
    solution = run(small(*states))
    assert solution.status == Status.CONVERGED
    np.testing.assert_allclose(solution.gains, gains, rtol=1e-12)
    assert solution.gain == solution.gains[0]


def test_the_first_of_tied_actions_is_taken():
    # Action 1 pays its reward sooner, so any discount would prefer it.
    solution = run(small([(0, {1: 1}), (2, {2: 1})], [(2, {0: 1})], [(0, {0: 1})]))
    assert solution.policy[0] == 0
    np.testing.assert_allclose(solution.value[:3], [-0.5, 0.5, -1.5], atol=1e-12)


@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize(
    "states",
    [
        ([(1, {0: 1 - 1e-6, 1: 1e-6})], [(0, {1: 1 - 1e-6, 0: 1e-6})]),
        ([(1, {0: 1})], [(2, {1: 1})], [(-1e6, {0: 1})]),
        ([(1e9, {0: 1})], [(1e-3, {2: 1})], [(2e-3, {1: 0.5, 2: 0.5})]),
        # Two pairs, whose biases are too large to hold the differences within a pair.
        (
            [(1, {1: 1}), (1.01, {1: 1})],
            [(2, {0: 1 - 1e-6, 2: 1e-6})],
            [(0.3, {3: 1})],
            [(0, {2: 1 - 1e-6, 0: 1e-6})],
        ),
    ],
)
def test_rare_moves_and_huge_rewards_spoil_no_gain(states, dtype):
    lists = small(*states, dtype=dtype)
    solution = run(lists)
    assert solution.converged
    audit(lists, solution)


@pytest.mark.exhaustive
def test_limits_keep_the_bound_true():
    lists = small(
        [(1, {0: 1}), (0, {1: 1})], [(1, {1: 1}), (0, {2: 1})], [(1, {2: 1}), (0, {3: 1})],
        [(5, {3: 0.7, 0: 0.3})],
    )  # fmt: skip
    runs = [run(lists, max_iterations=n, tol=1e-9) for n in (0, 1, 100)]
    assert [x.status for x in runs] == [Status.MAX_ITERATIONS] * 2 + [Status.CONVERGED]
    assert [x.iterations for x in runs[:2]] == [0, 1]
    assert runs[-1].error_bound <= 1e-9
    runs.append(run(lists, max_iterations=100, tol=1e-20))
    assert runs[-1].status == Status.PRECISION_LIMIT
    for solution in runs:
        audit(lists, solution)


@pytest.mark.exhaustive
def test_durations_give_the_best_reward_per_unit_of_time():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        moves = [dict(zip((0, s, (s + 1) % S), [0.2, 0.3, 0.5], strict=True)) for s in range(1, S)]
        moves = [{0: 0.4, 1: 0.6}, *moves[:-1], {0: 1}]
        lists = small(*([(rng.normal(), move) for _ in range(A)] for move in moves))
        durations = 10 ** rng.uniform(-2, 2, (S, A))
        solution = run(lists, durations=durations)
        best = exact_gains.best_rates(exact.rows_of(lists), durations)
        assert solution.converged
        assert exact.distance(solution.gains, [best] * S) <= solution.error_bound
    assert run(lists, durations=-durations).status == Status.INVALID_INPUT
