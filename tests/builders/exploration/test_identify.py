"""States may count as one only if they behave alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp

START = {"cell": 0, "time": 0, "total": 0.0}


def corridor(params, state, action, event):
    """Left or right among four cells. The last pays 1, or 2 from the time `bonus` on."""
    cell, time = jnp.clip(state["cell"] + 2 * action - 1, 0, 3), state["time"] + 1
    reward = (cell == 3) * jnp.where(time >= params["bonus"], 2.0, 1.0)
    done = (cell == 3) | (time >= params["limit"])
    return 1.0, {"cell": cell, "time": time, "total": state["total"] + reward}, reward, done


def cell(state):
    return state["cell"]


def search(bonus=10**6, limit=10**6, **options):
    params = {"bonus": bonus, "limit": limit}
    return jaxdp.explore(corridor, params, start=START, num_actions=2, identify=cell, **options)


def test_a_counter_that_nothing_reads_is_left_out():
    found = search()
    assert found.states["cell"].tolist() == found.states["time"].tolist() == [0, 1, 2]
    assert found.mdp.rewards.tolist() == [[0, 0, 0], [0, 0, 1]]
    later = {"cell": np.array([2, 1, 3, 1.5]), "time": np.full(4, 77), "total": np.full(4, np.nan)}
    assert jax.vmap(found.index)(later).tolist() == [2, 1, -1, -1]
    rebuilt = found.rebuild({"bonus": 0, "limit": 10**6})
    assert rebuilt.rewards.tolist() == [[0, 0, 0], [0, 0, 2]]


def test_a_rebuild_checks_the_claim_again():
    with pytest.raises(ValueError, match="identify leaves out something"):
        search(horizon=30).rebuild({"bonus": 20, "limit": 10**6})


def test_a_counter_that_a_reward_reads_is_refused_with_both_outcomes():
    message = (
        r"After 9\d\d steps, in the state {'cell': 2, 'time': 9\d\d, 'total': 0.0}, action 1 "
        r"pays 2 and ends .* as {'cell': 2, 'time': 2, 'total': 0.0}.* there it pays 1 and ends"
    )
    with pytest.raises(ValueError, match=message):
        search(bonus=901)


def test_a_time_limit_is_a_difference_unless_it_is_the_horizon():
    for horizon in (None, 21):
        with pytest.raises(ValueError, match=r"After 19 steps.* ends the episode.* leads to"):
            search(limit=20, horizon=horizon)
    assert search(limit=20, horizon=20).mdp.num_states == 3
    with pytest.raises(ValueError, match=r"After 19 steps.* pays 2"):
        search(bonus=20, limit=20, horizon=20)


def test_a_difference_that_no_rollout_would_reach_is_found():
    def lock(_, state, action, event):
        """Only one of three actions goes on, and in cell 40 the two ways in are told apart."""
        x, way = state
        goes_on = (action == 0) | ((action == 1) & (x == 39))
        after = jnp.where(goes_on & (x < 40), x + 1, -1), action
        return 1.0, after, 1.0 * (x == 40) * way

    with pytest.raises(
        ValueError, match=r"After 40 steps, in the state \(40, 1\), action 0 pays 1"
    ):
        jaxdp.explore(lock, start=(0, 0), num_actions=3, identify=lambda state: state[0])


def test_mirror_images_may_count_as_one_if_their_chances_agree():
    def walk(right, x, action, event):
        x += 2 * event - 1
        return jnp.where(event == 1, right, 1 - right), x, -1.0, abs(x) == 3

    def mirrored(right):
        return jaxdp.explore(walk, right, start=0, num_actions=1, num_events=2, identify=jnp.abs)

    # A fair walk takes 3^2 - x^2 steps to get 3 away from 0.
    np.testing.assert_allclose(jaxdp.solve(mirrored(0.5).mdp, 1.0).value, [-9, -8, -5], atol=1e-6)
    with pytest.raises(ValueError, match=r"with chance 0\.[46].* with chance 0\.[46]"):
        mirrored(0.6)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feasible": lambda _, x, a: a * x["time"] < 9}, r"actions are \[0\].* are \[0, 1\]"),
        ({"terminal": lambda _, x: x["time"] == 9}, r"After 9 steps.* the episode is over"),
    ],
)
def test_the_choices_must_agree_too(options, message):
    with pytest.raises(ValueError, match=message):
        search(**options)


def test_samples_are_checked_as_events_are():
    def noisy(wear, state, action, key):
        slips = jax.random.bernoulli(key, 0.25 + wear * state[1])
        return 1.0, ((state[0] + 1 - slips) % 2, state[1] + 1), 1.0 * slips

    def sample(wear):
        options = {"samples": 99, "horizon": 30, "identify": lambda state: state[0]}
        return jaxdp.explore(noisy, wear, start=(0, 0), num_actions=1, **options)

    assert sample(0.0).mdp.num_states == 2
    with pytest.raises(ValueError, match="identify leaves out something"):
        sample(0.01)
