"""Each experiment runs from its config, draws its picture, and reaches its conclusion."""

import importlib

import numpy as np
import pytest

import jaxdp
from experiments.common import CONFIGS, sweeps_until
from experiments.return_distribution import cvar
from jaxdp import reference
from jaxdp.cli.config import read_toml


@pytest.fixture
def run(tmp_path):
    def run(name, **smaller):
        module = importlib.import_module(f"experiments.{name}")
        config = read_toml(CONFIGS / f"{name}.toml", module.Config).model_copy(update=smaller)
        results = module.run(config)
        module.show(config, results, tmp_path)
        assert list(tmp_path.glob("*.png"))
        return results

    return run


def test_without_slip_the_sweeps_follow_the_distance_not_gamma(run):
    solutions = run("discounting").values()
    assert [sweeps_until(s, 1e-6) for s in solutions] == [7, 7]
    assert [float(s.value[0]) for s in solutions] == pytest.approx([-4.68559, -5.85198506])


def test_policy_iteration_takes_fewer_steps_to_the_same_value(run):
    (policy, _), (value, _) = run("policy_vs_value", repeats=1).values()
    assert policy.iterations < value.iterations / 2
    assert [float(policy.value[0]), float(value.value[0])] == pytest.approx(
        [-6.42825187] * 2, abs=1e-6
    )


@pytest.mark.exhaustive
def test_more_evaluation_sweeps_trade_outer_steps_for_total_sweeps(run):
    errors = run("evaluation_sweeps")
    steps = np.array([len(error) for error in errors.values()])
    assert (np.diff(steps) <= 0).all()
    assert (np.diff(steps * list(errors)) > 0).all()


def test_in_place_updates_take_fewer_sweeps(run):
    assert [sweeps_until(s, 1e-6) for s in run("in_place").values()] == [21, 15]


def test_no_value_falls_in_policy_iteration(run):
    gains = np.diff([value for _, value in run("policy_improvement")], axis=0)
    assert gains.min() > -1e-12
    assert gains.max() > 0.1


@pytest.mark.one_in(2)
def test_always_left_on_the_slippery_walk(run):
    solution = run("slippery_walk")
    np.testing.assert_allclose(solution.history.value[0], [0, 0, 0, 0, 0, 1 / 6, 0])
    np.testing.assert_allclose(
        solution.value, np.array([0, 1, 4, 13, 40, 121, 0]) / 364, atol=1e-10, rtol=0
    )


@pytest.mark.exhaustive
def test_posterior_sampling_learns_where_greed_does_not(run):
    regrets = run("posterior_sampling", episodes=150, seeds=8)
    late = {name: regret[:, -30:].mean() for name, regret in regrets.items()}
    assert (
        late["posterior sampling"]
        < min(late["greedy"], regrets["posterior sampling"][:, :10].mean()) / 2
    )


@pytest.mark.exhaustive
def test_optimism_and_posterior_sampling_both_stop_losing(run):
    for regret in run("optimism", steps=30_000, seeds=2).values():
        # Staying at the bank would lose over 0.4 in every step.
        assert (regret[:, -1] - regret[:, 49]).mean() < regret[:, 49].mean() / 2 < 0.1 * 15_000


@pytest.mark.exhaustive
def test_inverse_rl_recovers_the_rewards(run):
    true, learned, _ = run("inverse_rl", demonstrations=1000, updates=120)
    assert np.corrcoef(true.ravel(), learned.ravel())[0, 1] > 0.95


@pytest.mark.exhaustive
def test_the_baseline_exposes_the_planted_bug(run):
    (right, _), (wrong, _) = run("q_learning").values()
    assert right[-1] < min(right[0], wrong[-1]) / 4


@pytest.mark.exhaustive
def test_precaution_holds_the_interest_rate_below_impatience(run):
    market = run("aiyagari", bisections=11)[-1]
    assert 0 < market.interest < 1 / 0.96 - 1.005
    assert market.supply == pytest.approx(market.demand, rel=0.02)
    assert market.shares.sum() == pytest.approx(1)
    assert market.shares[-1] < 1e-4  # The grid's top does not bind.


def test_caution_lowers_the_mean_return_and_raises_its_worst_tail(run):
    bold, cautious = run("return_distribution").values()
    cliff = jaxdp.envs.cliff_walking(slip=0.005)
    best = reference.backward_induction(*jaxdp.to_dense(cliff), 40)[0] @ np.asarray(cliff.start)
    assert cvar(bold, 1) == pytest.approx(best, abs=1e-9)
    assert cvar(np.array([0.9, 0, 0.05, 0.05]), 0.08) == pytest.approx(-(0.15 + 0.06) / 0.08)
    assert cvar(cautious, 1) < cvar(bold, 1)
    assert cvar(cautious, 0.01) > cvar(bold, 0.01)
