"""Steps that are done, and the search for a simulator's states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import reference
from jaxdp.builders.exploration.numbering import Numbering, look_up
from jaxdp.models import capabilities

GOAL, GAMMA = 6, 0.9


def bet(heads, coins, stake, event):
    """The gambler's problem, with stakes up to 3. It ends at either end, and pays the coins."""
    coins = coins + (2 * event - 1) * (stake + 1)
    done = (coins <= 0) | (coins >= GOAL)
    return jnp.where(event == 1, heads, 1 - heads), coins, done * jnp.maximum(coins, 0), done


def bet_values(heads):
    transitions, rewards = np.zeros((GOAL, 3, GOAL)), np.zeros((GOAL, 3))
    for coins, stake, event in np.ndindex(GOAL, 3, 2):
        chance, after = (heads, coins + stake + 1) if event else (1 - heads, coins - stake - 1)
        if 0 < after < GOAL:
            transitions[coins, stake, after] += chance
        else:
            rewards[coins, stake] += chance * max(after, 0)
    return reference.policy_iteration(transitions, rewards, GAMMA)[0]


@pytest.mark.parametrize("tabulate", [True, False])
def test_a_done_step_pays_and_ends_wherever_it_leads(tabulate):
    def build(heads):
        sizes = {"states": GOAL, "num_actions": 3, "num_events": 2}
        return jaxdp.function_mdp(bet, heads, **sizes, tabulate=tabulate)

    for mdp in (build(0.4), jax.jit(build)(0.4), capabilities.stored(build(0.4))):
        np.testing.assert_allclose(jaxdp.solve(mdp, GAMMA).value, bet_values(0.4), atol=1e-9)
        keys = jax.random.split(jax.random.key(0), 50)
        steps = jax.vmap(lambda key, mdp=mdp: jaxdp.sample_step(mdp, 5, 1, key))(keys)
        seen = zip(steps.reward.tolist(), steps.done.tolist(), strict=True)
        assert set(seen) == {(7.0, True), (0.0, False)}


@pytest.mark.exhaustive
def test_a_shortened_table_keeps_its_chance_of_ending():
    def step(_, state, action, event):
        return 1 / 1024, jnp.maximum(state - event, 0) % 4, 1.0, event % 4 == 0

    mdp = jaxdp.function_mdp(step, states=8, num_actions=128, num_events=1024)
    assert mdp.row_length < 1024
    np.testing.assert_allclose(jaxdp.solve(mdp, GAMMA).value, 1 / (1 - GAMMA * 0.75))


def boxed_bet(heads, state, stake, event):
    chance, coins, *rest = bet(heads, state["coins"], stake, event)
    return chance, {"coins": coins, "odd": (coins % 2 == 1, -0.0 * jnp.ones(2) * stake)}, *rest


def boxed(coins):
    return {"coins": coins, "odd": (coins % 2 == 1, np.zeros(2))}


def test_the_states_of_a_pytree_are_found_and_mapped_both_ways():
    found = jaxdp.explore(boxed_bet, 0.4, start=boxed(2), num_actions=3, num_events=2)
    coins = np.asarray(found.states["coins"])
    assert coins[0] == 2
    assert sorted(coins) == [1, 2, 3, 4, 5]
    value = jaxdp.solve(found.mdp, GAMMA).value
    np.testing.assert_allclose(value, bet_values(0.4)[coins], atol=1e-9)
    numbers = jax.jit(lambda found: jax.vmap(found.index)(found.states))(found)
    assert numbers.tolist() == list(range(5))
    assert [found.index(boxed(x)) for x in (0, 6, 2.5)] == [-1, -1, -1]

    slope = jax.grad(lambda heads: jaxdp.solve(found.rebuild(heads), GAMMA).value[0])(0.45)
    assert slope == pytest.approx((bet_values(0.450001) - bet_values(0.449999))[2] / 2e-6)


def test_starts_masks_and_terminal_states_limit_the_search():
    found = jaxdp.explore(
        lambda _, x, action, event: (1.0, x + 0.5 + action, -1.0),
        starts=(np.array([0, 1, 0]), [0.25, 0.5, 0.25]),
        num_actions=2,
        feasible=lambda _, x, action: action == 0,
        terminal=lambda _, x: x >= 2,
    )
    assert sorted(found.states.tolist()) == [0, 0.5, 1, 1.5, 2]
    assert found.mdp.start @ jaxdp.solve(found.mdp, GAMMA).value == pytest.approx(
        -(3.439 + 1.9) / 2
    )


def test_rows_keep_their_numbers_while_the_table_grows():
    rows = np.random.default_rng(0).integers(12, size=(6000, 3)).astype(np.uint32)
    numbering = Numbering(3)
    numbers = np.concatenate([numbering.add(part) for part in np.array_split(rows, 40)])
    assert numbering.count == len(np.unique(rows, axis=0))
    np.testing.assert_array_equal(numbering.words[numbers], rows)
    find = jax.jit(jax.vmap(look_up, (None, None, 0)))
    np.testing.assert_array_equal(find(numbering.slots, numbering.words, rows), numbers)


def test_a_search_compiles_a_bounded_number_of_times(compilations):
    def step(_, cell, action, event):
        return 1.0, cell.at[action].add(1) % 200, 0.0

    found = jaxdp.explore(step, start=np.zeros(2, np.int32), num_actions=2)
    assert found.mdp.num_states == 200**2
    assert len(compilations) <= 4


def slippery(slip, x, action, event):
    slips = jax.jit(jax.random.uniform)(jax.random.key(0)) < slip
    return 1.0, jnp.where(slips & (x == 2), 0, x + 1), 0.0, x == 3


def test_a_key_is_refused_if_and_only_if_it_matters():
    assert jaxdp.explore(slippery, 0.0, start=0, num_actions=1).mdp.num_states == 4
    with pytest.raises(ValueError, match="depends on random numbers at state 2, action 0"):
        jaxdp.explore(slippery, 1e-9, start=0, num_actions=1)
    assert jaxdp.explore(slippery, 1e-9, start=0, num_actions=1, check_keys=False)


def raw_key_in_state(_, key, action, event):
    return 1.0, jax.random.split(key)[0], 0.0


def key_in_loop(_, x, action, event):
    def draw(i, _):
        return jax.random.uniform(jax.random.key(i))

    return 1.0, x, jax.lax.fori_loop(0, 2, draw, 0.0)


@pytest.mark.parametrize(
    ("step", "start", "message"),
    [
        (lambda _, x, a, e: (1.0, x + 1, 0.0), 0, "more than max_states = 50 states.* being 50"),
        (lambda _, x, a, e: (1.0 - (x == 7), x + 1, 0.0), 5, "at state 7, action 0 sum to 0"),
        (lambda _, x, a, e: (1.0, jnp.sqrt(x - 1), 0.0), 1.0, "NaN at state 0.0, action 0"),
        (lambda _, x, a, e: (1.0, (x, x), 0.0), 0, "next_state must have arrays of shapes"),
        (lambda _, x, a, e: (1.0, x["a"], 0.0), {"a": 0}, "must have the structure of start"),
        (lambda _, x, a, e: (x, 0.0), 0, "step must return"),
        (raw_key_in_state, np.uint32([0, 0]), "depends on random numbers"),
        (key_in_loop, 0, "depends on random numbers"),
    ],
)
def test_a_faulty_simulator_is_named(step, start, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.explore(step, start=start, num_actions=1, max_states=50)


def test_keys_and_tracers_cannot_be_searched():
    with pytest.raises(ValueError, match="start holds a PRNG key"):
        jaxdp.explore(raw_key_in_state, start=jax.random.key(0), num_actions=1)
    with pytest.raises(ValueError, match="num_events is 1"):
        jaxdp.explore(lambda _, s, a, e: (0.4, s, 0.0), start=0, num_actions=1)
    with pytest.raises(ValueError, match="rebuild"):
        jax.jit(lambda p: jaxdp.explore(bet, p, start=2, num_actions=3, num_events=2))(0.4)


def test_a_rare_integer_draw_is_refused_in_a_model_of_one_state():
    def step(key, state, action, event):
        return 1.0, state, -100.0 * (jax.random.randint(key, (), 0, 100) >= 99)

    for seed in range(10):
        with pytest.raises(ValueError, match="depends on random numbers at state 0, action 0"):
            jaxdp.explore(step, jax.random.key(seed), start=0, num_actions=1)


def test_a_draw_that_matters_only_deep_in_a_wide_search_is_refused():
    def step(_, x, action, event):
        slips = (x == 3000) & jax.random.bernoulli(jax.random.key(0), 1e-4)
        return 1.0, 2 * x + action, 1.0 * slips, x >= 2048

    with pytest.raises(ValueError, match="depends on random numbers at state 3000"):
        jaxdp.explore(step, start=1, num_actions=2)


def sell(params, stock, action, event):
    assert (stock.dtype, action.dtype, event.dtype) == (np.int16, np.int32, np.int32)
    left = stock - jnp.asarray([1, 2], np.int16)[params["lot"]]
    return 1.0, left, PRICE_FACTOR * params["price"], left <= 0


PRICE_FACTOR = 1


@pytest.fixture(scope="module")
def shop():
    return jaxdp.explore(sell, {"price": 2, "lot": 1}, start=np.int16(4), num_actions=1)


def test_a_rebuild_takes_a_fraction_where_the_search_had_an_integer(shop):
    def rewards(price):
        return shop.rebuild({"price": price, "lot": 1}).rewards

    assert rewards(2.75).tolist() == jax.jit(rewards)(2.75).tolist() == [[2.75, 2.75]]
    assert jax.grad(lambda price: rewards(price).sum())(2.75) == 2


def test_a_rebuild_never_mixes_in_a_changed_global(shop, monkeypatch):
    monkeypatch.setitem(globals(), "PRICE_FACTOR", 10)
    assert shop.rebuild({"price": 3, "lot": 1}).rewards.tolist() == [[3, 3]]
    with pytest.raises(ValueError, match="what it reads has changed"):
        shop.rebuild({"price": 2.75, "lot": 1})


def test_a_rebuild_that_reaches_a_new_state_says_so(shop):
    with pytest.raises(ValueError, match=r"from state 4, action 0.* the search did not find"):
        shop.rebuild({"price": 2, "lot": 0})
    assert not jax.jit(lambda lot: shop.rebuild({"price": 2, "lot": lot}).valid)(0)


def test_a_rebuild_that_makes_a_draw_matter_is_refused():
    found = jaxdp.explore(slippery, 0.0, start=0, num_actions=1)
    assert found.rebuild(0.0).successors.ravel().tolist() == [1, 2, 3, 0]
    with pytest.raises(ValueError, match="these params, step depends on random numbers at state 2"):
        found.rebuild(1e-9)


def climb(stride, height, action, event):
    return 1.0, height + 1 + stride * action, -1.0 * action * height


def test_plans_within_the_horizon_are_exact_with_their_final_values():
    found = jaxdp.explore(climb, 1, start=0, num_actions=2, horizon=3)
    assert sorted(found.states.tolist()) == list(range(7))
    assert "up to 3 decisions" in repr(found)

    def best(height, left):
        moves = (climb(1, height, action, 0) for action in (0, 1))
        return max(reward + best(x, left - 1) for _, x, reward in moves) if left else 3.0 * height

    for mdp in (found.mdp, found.rebuild(1)):
        plan = jaxdp.backward_induction(mdp, 3, final_value=3.0 * found.states)
        assert plan.value[0, 0] == best(0, 3)


def test_a_rebuild_may_not_open_a_shorter_way_to_the_horizon():
    def step(jump, x, action, event):
        return 1.0, jnp.minimum(x + jump, 3), 1.0

    with pytest.raises(ValueError, match="found only after more steps"):
        jaxdp.explore(step, 1, start=0, num_actions=1, horizon=3).rebuild(3)


def test_with_no_max_states_continuous_states_are_refused_early():
    def step(_, x, action, event):
        return 1.0, jnp.sin(1.7 * x + action), 0.0

    with pytest.raises(ValueError, match=r"continuous: state takes .* the \d?\d,\d\d\d found"):
        jaxdp.explore(step, start=0.3, num_actions=2, max_states=None)


def test_a_counter_that_never_ends_is_named(monkeypatch, capsys):
    def step(_, state, action, event):
        return 1.0, {"cell": (state["cell"] + action) % 3, "time": state["time"] + 1}, 0.0

    monkeypatch.setattr("jaxdp.builders.exploration.explore._QUIET_SECONDS", 0)
    with pytest.raises(ValueError, match=r"max_states = 90 .* state\['time'\] keeps growing"):
        jaxdp.explore(step, start={"cell": 0, "time": 0}, num_actions=2, max_states=90)
    assert "state['time'] keeps growing" in capsys.readouterr().err


def toss(heads, coins, action, key):
    """Wins or loses a coin. It ends with none or three, and pays for three."""
    coins += jnp.where(jax.random.bernoulli(key, heads), 1, -1)
    return 1.0, coins, coins == 3, coins % 3 == 0


def test_samples_are_merged_into_an_estimate():
    found = jaxdp.explore(toss, 0.6, start=1, num_actions=1, samples=10_000)
    assert (found.mdp.num_states, found.mdp.row_length) == (2, 2)
    assert "an estimate from 10,000 samples" in repr(found)
    heads = float(jaxdp.to_dense(found.mdp)[0][0, 0, 1])
    assert heads == pytest.approx(0.6, abs=4 * np.sqrt(0.6 * 0.4 / 10_000))
    assert 10_000 * heads == pytest.approx(round(10_000 * heads), abs=1e-9)
    for mdp in (found.mdp, found.rebuild(0.6)):
        np.testing.assert_allclose(mdp.rewards, [[0, heads]], rtol=1e-11)
    other = jaxdp.explore(toss, 0.6, start=1, num_actions=1, samples=10_000, seed=1)
    assert other.mdp.rewards[0, 1] != found.mdp.rewards[0, 1]


def test_samples_that_differ_only_in_their_reward_stay_apart():
    def step(_, x, action, key):
        return 1.0, x, action * jax.random.randint(key, (), 0, 3)

    mdp = jaxdp.explore(step, start=0, num_actions=2, samples=300).mdp
    assert sorted(mdp.payoffs[:, 1, 0].tolist()) == [0, 1, 2]
    assert mdp.probabilities[:, 0, 0].tolist() == [1, 0, 0]


def test_samples_must_come_from_the_event():
    with pytest.raises(ValueError, match="does not come from its event"):
        jaxdp.explore(slippery, 0.5, start=0, num_actions=1, samples=10)
    with pytest.raises(ValueError, match="samples takes the place of num_events"):
        jaxdp.explore(toss, 0.5, start=1, num_actions=1, num_events=2, samples=10)
