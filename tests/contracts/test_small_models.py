"""Contracts 1 to 4 on small models, against exact rational answers. Everything is traced."""

import math

import numpy as np
import pytest

from jaxdp import Status
from tests.contracts import harness
from tests.contracts.harness import END, EXACT_SOLVERS, SOLVERS, audit, run, small

pytestmark = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name in ("gauss_seidel", "modified")))
        for name in SOLVERS
    ],
)
MIXED = (
    [(1, {0: 0.5, 1: 0.5}), (0.9, {2: 1})],
    [(0.2, {0: 0.3, 2: 0.7}), (1.1, {1: 0.9, 2: 0.1})],
    [(0.5, {0: 1})],
)


def solved(name, lists, gamma, **options):
    solution = run(name, lists, gamma, **options)
    audit(lists, gamma, solution)
    assert solution.converged
    return solution


def scaled(states, factor):
    return [[(reward * factor, moves) for reward, moves in actions] for actions in states]


@pytest.mark.parametrize(("gamma", "value"), [(0, 1), (0.999, 1000), (0.9999, 10000)])
@pytest.mark.one_in(5)
def test_one_state_that_pays_one(name, gamma, value):
    assert solved(name, small([(1, {0: 1})]), gamma).value[0] == pytest.approx(value, abs=2e-6)


@pytest.mark.parametrize("gamma", [0.99, 1])
def test_zero_rewards_are_worth_exactly_zero(name, gamma):
    solution = solved(name, small([(0, {1: 1}), (-1, {END: 1})], [(0, {0: 0.5, 1: 0.5})]), gamma)
    assert not solution.value.any()


@pytest.mark.parametrize("factor", [1e-9, 1e6])
def test_the_scale_of_the_rewards_does_not_matter(name, factor):
    plain, other = (
        solved(name, small(*MIXED), 0.99),
        solved(name, small(*scaled(MIXED, factor)), 0.99),
    )
    np.testing.assert_array_equal(other.policy, plain.policy)
    assert other.error_bound / factor <= 1.1e-6


def test_one_huge_penalty_does_not_loosen_the_answer(name):
    assert solved(name, small([*MIXED[0], (-1e9, {1: 1})], *MIXED[1:]), 0.99).error_bound <= 1e-6


def test_rows_that_miss_one_leak_no_value(name):
    thirds = [(1, dict.fromkeys(range(3), 0.333333))]
    assert solved(name, small(thirds), 0.9999).value[0] == pytest.approx(10000, abs=2e-6)


@pytest.mark.one_in(5)
def test_the_bound_covers_a_float32_stall(name):
    lists = small([(1, {0: 1})], [], dtype=np.float32)
    solution = run(name, lists, 0.9999)
    audit(lists, 0.9999, solution)
    assert solution.error_bound < math.inf
    assert solution.status in (Status.CONVERGED, Status.PRECISION_LIMIT)


def test_rounding_does_not_keep_a_periodic_chain_from_converging(name):
    solved(name, small([(1, {1: 1})], [(0.3, {0: 1})], dtype=np.float32), 0.998)


def test_a_rare_exit(name):
    assert solved(name, small([(-1, {0: 1 - 1e-4, END: 1e-4})]), 1).value[0] == pytest.approx(
        -10000
    )


def test_a_very_rare_goal_is_found_or_not_claimed(name):
    lists = small([(1e-7, {0: 1 - 1e-7, 1: 1e-7})], [])
    solution = run(name, lists, 1)
    audit(lists, 1, solution)
    assert name not in EXACT_SOLVERS or (solution.converged and solution.iterations < 10)


def test_an_absorbing_state_that_nobody_marked(name):
    assert solved(name, small([(-1, {0: 0.5, 1: 0.5})], [(0, {1: 1})]), 1).value[
        0
    ] == pytest.approx(-2)


def test_a_state_that_must_pay_forever_and_one_that_risks_it(name):
    lists = small([(-1, {0: 1})], [(5, {0: 1e-9, END: 1 - 1e-9})], [(5, {1: 1}), (-2, {END: 1})])
    assert solved(name, lists, 1).value.tolist() == [-math.inf, -math.inf, -2, -2]


@pytest.mark.parametrize("gain", [1, 1e-12])
def test_reward_that_can_be_gained_forever(name, gain):
    solution = run(name, small([(gain, {1: 1}), (1e6, {END: 1})], [(0, {0: 1})]), 1)
    assert solution.status == Status.UNBOUNDED
    assert (solution.value == math.inf).all()
    assert solution.error_bound == math.inf


def test_a_cycle_gains_on_balance_or_cancels_or_loses(name):
    def status(loss):
        return run(name, small([(2, {1: 1})], [(-loss, {0: 1})], []), 1).status

    assert [status(1.999), status(2), status(2.001)] == [
        Status.UNBOUNDED,
        Status.CANCELLING_CYCLE,
        Status.CONVERGED,
    ]


def test_a_tie_that_stalls_is_not_taken(name):
    assert (
        solved(name, small([(0, {0: 1}), (0, {1: 1}), (1, {END: 1})], [(1, {END: 1})]), 1).policy[0]
        == 2
    )


@pytest.mark.parametrize("first", [0, 1])
def test_an_exact_tie_between_a_slow_and_a_quick_way_goes_to_the_first(name, first):
    ways = [(0, {1: 1}), (7, {END: 1})]
    assert solved(name, small(ways[::-1] if first else ways, [(1, {1: 1})]), 0.875).policy[0] == 0


def test_a_gain_far_below_the_tolerance_is_no_tie(name):
    assert solved(name, small([(1, {0: 1}), (1 + 1e-9, {0: 1})], []), 0.9).policy[0] == 1


@pytest.mark.exhaustive
def test_warm_starts_reach_the_same_answer_and_a_cut_short_bound_holds(name):
    free_or_lose = small([(0, {0: 1}), (1, {1: 1})], [(-2, {END: 1})])
    for guess in ([50.0, 3, 0, 0], [-1e9, 1e9, 1, 1], [1e300, -1e300, 0, 1e-300]):
        options = {"init": np.array(guess), "max_iterations": 10**6}
        assert solved(name, free_or_lose, 1, **options).value[0] == 0
        solved(name, small(*MIXED), 0.99, **options)
    lists = small(*MIXED[:2], [(0.5, {0: 0.99, END: 0.01})])
    for gamma in (0.99, 1):
        for limit in (0, 1, 2):
            solution = run(name, lists, gamma, init=np.array([0.0, 0, 9, 9]), max_iterations=limit)
            audit(lists, gamma, solution)
            assert solution.iterations <= limit
            assert name in EXACT_SOLVERS or solution.status == Status.MAX_ITERATIONS


@pytest.mark.parametrize(
    ("field", "index", "value"),
    [
        ("rewards", (0, 0), math.nan),
        ("rewards", (0, 0), math.inf),
        ("probabilities", (0, 0, 0), math.nan),
        ("probabilities", (0, 0), [1.5, -0.5, 0]),
        ("probabilities", (0, 0, 0), 0.4),
        ("next_states", (0, 0, 0), harness.S),
        ("next_states", (0, 0, 0), -1),
        ("action_mask", 0, False),
    ],
)
def test_a_bad_traced_model_is_invalid(name, field, index, value):
    lists = small(*MIXED)
    getattr(lists, field)[index] = value
    solution = run(name, lists, 0.9)
    assert solution.status == Status.INVALID_INPUT
    assert np.isnan(solution.value).all()
    assert (solution.error_bound, solution.iterations) == (math.inf, 0)


@pytest.mark.parametrize("gamma", [-0.1, 1.01, math.nan, 1.0])
def test_a_bad_traced_gamma_or_no_end_is_invalid(name, gamma):
    assert run(name, small(*MIXED), gamma).status == Status.INVALID_INPUT
