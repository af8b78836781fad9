"""The average reward on small models of one shape, against rational arithmetic."""

import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import Status
from tests import exact
from tests.contracts import oracle, random_models
from tests.contracts.harness import END, A, S, build, small


@jax.jit
def _traced(lists, options):
    return jaxdp.average_reward(build(lists), **options)


def run(lists, **options):
    return jax.device_get(_traced(lists, options))


def audit(lists, solution):
    assert not oracle.faults(oracle.Average(lists), solution)


def best_rate(lists, durations):
    """The best reward per unit of time, where every policy has one closed class and no end."""
    table = exact.rows_of(lists)

    def rate(policy):
        chain = [rows[a] for rows, a in zip(table, policy, strict=True)]
        (shares,) = exact.closed_classes(chain)
        time = sum(p * Fraction(durations[s, policy[s]]) for s, p in shares.items())
        return sum(p * chain[s].reward for s, p in shares.items()) / time

    return max(map(rate, itertools.product(*table)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_awkward_models_with_ends_have_the_exact_gains(dtype):
    for seed in range(100):
        lists = random_models.small(np.random.default_rng(seed), dtype)
        audit(lists, run(lists))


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


@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.exhaustive)]
)
def test_a_gain_of_zero_beside_a_fair_bet_converges(dtype):
    # The bet wins 7 with chance 0.3, and otherwise loses 3: in two steps, or within one.
    slow = small([(0, {0: 1}), (0, {1: 0.3, 2: 0.7})], [(7, {0: 1})], [(-3, {0: 1})], dtype=dtype)
    quick = small([(0, {0: 1}), (0, {0: 0.3, 1: 0.7})], dtype=dtype)
    quick = quick._replace(rewards=np.outer([0, 1, 0], [7, -3, 0]) * np.ones((S, 1, 1)))
    for lists in (slow, quick._replace(rewards=quick.rewards.astype(dtype))):
        solution = run(lists)
        assert solution.converged
        assert solution.policy[0] == 0
        assert exact.distance(solution.gains, oracle.Average(lists).value) <= solution.error_bound
        assert solution.error_bound < 1000 * np.finfo(dtype).eps


@pytest.mark.exhaustive
def test_a_fair_bet_converges_with_durations_and_against_nature():
    bet = jaxdp.sparse_mdp(np.zeros((1, 2, 2), int), np.full((1, 2, 2), 0.5), [[[0, 0], [1.0, -1]]])
    timed = jaxdp.average_reward(bet, durations=[[1, 2]])
    for solution in (timed, jaxdp.average_reward(jaxdp.robust_mdp(bet, 0.0))):
        assert solution.converged
        assert abs(solution.gain) <= solution.error_bound < 1e-13


@pytest.mark.parametrize(
    ("dtype", "rare"),
    [(np.float64, 1e-16), pytest.param(np.float32, 1e-7, marks=pytest.mark.exhaustive)],
)
def test_a_bias_that_rounding_decides_has_not_converged(dtype, rare):
    def pairs(e):
        rows = [{0: 0.5 - e, 1: 0.5, 2: e}, {0: 0.5, 1: 0.5}, {0: e, 2: 0.5 - e, 3: 0.5}]
        states = zip([0.1, 0.7, 0.3, 0.5], [*rows, {2: 0.5, 3: 0.5}], strict=True)
        return small(*([state] for state in states), dtype=dtype)

    assert run(pairs(rare)).status == Status.PRECISION_LIMIT
    solution = run(pairs(rare**0.25))
    assert solution.converged
    np.testing.assert_allclose(solution.value, [-0.2, 0.4, -0.2, 0], atol=1e-3)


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
        ([(-1, {0: 1})], [(1e30, {0: 0.3, 1: 0.3, 2: 0.4})], [(-1e29, {0: 0.9, 1: 0.1})]),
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
        assert exact.distance(solution.gains, oracle.Average(lists).value) <= solution.error_bound


@pytest.mark.exhaustive
def test_durations_give_the_best_reward_per_unit_of_time():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        moves = [dict(zip((0, s, (s + 1) % S), [0.2, 0.3, 0.5], strict=True)) for s in range(1, S)]
        moves = [{0: 0.4, 1: 0.6}, *moves[:-1], {0: 1}]
        lists = small(*([(rng.normal(), move) for _ in range(A)] for move in moves))
        durations = 10 ** rng.uniform(-2, 2, (S, A))
        solution = run(lists, durations=durations)
        best = best_rate(lists, durations)
        assert solution.converged
        assert exact.distance(solution.gains, [best] * S) <= solution.error_bound
    assert run(lists, durations=-durations).status == Status.INVALID_INPUT
