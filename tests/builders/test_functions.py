"""A function model is never stale, and an equal trace compiles nothing."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp.unstable.tracing import digest

PRICE = 1.0
LAST = 2
each_storage = pytest.mark.parametrize("tabulate", [True, False])


def priced(_, state, action, event):
    return 1.0, (state + 1) % 3, PRICE * (state + 1)


def is_last(_, state):
    return state == LAST


def make(step, params=None, **options):
    return jaxdp.function_mdp(step, params, states=3, num_actions=1, num_events=1, **options)


@jax.jit
def successors(mdp):
    return mdp.expect(jnp.arange(3.0))[0]


@each_storage
def test_a_changed_global_gives_a_new_model_and_leaves_the_old_one(monkeypatch, tabulate):
    old = make(priced, terminal=is_last, tabulate=tabulate)
    monkeypatch.setitem(globals(), "PRICE", 10.0)
    monkeypatch.setitem(globals(), "LAST", 0)
    new = make(priced, terminal=is_last, tabulate=tabulate)
    assert (old.rewards.tolist(), new.rewards.tolist()) == ([[1, 2, 0]], [[0, 20, 30]])
    assert jaxdp.sample_step(old, 1, 0, jax.random.key(0)).reward == 2


@each_storage
def test_arrays_are_copied_and_an_equal_trace_compiles_nothing(compilations, tabulate):
    moves, shift = np.array([1, 2, 0]), np.zeros(64, int)

    def build():
        def step(shift, state, action, event):
            return 1.0, jnp.asarray(moves)[state] + shift[0], 0.0

        return make(step, shift, tabulate=tabulate)

    old = build()
    assert successors(old).tolist() == [1, 2, 0]
    compilations.clear()
    moves[:], shift[:] = [0, 0, 1], 1
    new = build()
    assert (successors(old).tolist(), successors(new).tolist()) == ([1, 2, 0], [1, 1, 2])
    assert not compilations


def test_an_untabulated_models_digest_follows_its_transitions():
    def build(stride):
        return make(lambda _, s, a, e: (1.0, (s + stride) % 3, 0.0), tabulate=False)

    assert digest(build(1)) == digest(build(1)) != digest(build(2))


@each_storage
def test_a_tracer_that_step_closes_over_is_differentiated(tabulate):
    def next_state(stay):
        def step(_, state, action, event):
            return jnp.where(event == 0, stay**2, 1 - stay**2), (state + event) % 3, 0.0

        sizes = {"states": 3, "num_actions": 1, "num_events": 2}
        return successors(jaxdp.function_mdp(step, **sizes, tabulate=tabulate))[0]

    with jax.checking_leaks():  # From state 0 the next is 1 - stay^2 on average.
        assert jax.jit(jax.grad(next_state))(0.25) == -0.5


def test_a_concrete_fault_is_raised_even_under_jit():
    with pytest.raises(ValueError, match=r"step is invalid: .* state 0, action 0 sum to 0\.5"):
        jax.jit(lambda: make(lambda _, s, a, e: (0.5, s, 0.0)))()


def test_a_fault_is_found_in_a_model_that_is_checked_in_blocks():
    def step(_, state, action, event):
        return 1.0, state + (state == 299_999), 0.0

    with pytest.raises(ValueError, match="next_state 300000 at state 299999, action 0, event 0"):
        jaxdp.function_mdp(step, states=300_000, num_actions=1, num_events=1)


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (
            lambda _, s, a, e: (1.0, s),
            {},
            r"must return \(probability, next_state, reward\), and optionally done$",
        ),
        (lambda _, s, a, e: (1.0, [s, s], 0), {}, r"found \(\(\), \(2,\), \(\)\)"),
        (priced, {"terminal": lambda _, s: jnp.ones(2, bool)}, "must each return one boolean"),
    ],
)
def test_results_of_the_wrong_shape_are_named(step, options, message):
    with pytest.raises(ValueError, match=message):
        make(step, **options)


@each_storage
def test_the_functions_get_the_default_integers(tabulate):
    def step(_, state, action, event):
        assert state.dtype == action.dtype == event.dtype == np.int64
        return 1.0, state, state / 3 - 0.001 * state**2

    mdp = jaxdp.function_mdp(
        step,
        states=50_000,
        num_actions=1,
        num_events=1,
        feasible=lambda _, state, action: state**2 * (action + 1) >= 0,
        terminal=lambda _, state: state**2 < 0,
        tabulate=tabulate,
    )
    states = np.arange(50_000)
    np.testing.assert_allclose(mdp.rewards[0], states / 3 - 0.001 * states**2, 1e-14, 1e-12)
    assert mdp.successors_of(0)[0].dtype == np.int32


def test_a_next_state_between_two_is_named():
    with pytest.raises(ValueError, match=r"next_state 0\.5 at state 1, action 0, .* not a whole"):
        make(lambda _, s, a, e: (1.0, s / 2, 0.0))


def test_a_next_state_may_be_a_list():
    mdp = jaxdp.function_mdp(
        lambda _, s, a, e: (1, [s[1], s[0]], 0), states=(2, 2), num_actions=1, num_events=1
    )
    assert mdp.successors.ravel().tolist() == [0, 2, 1, 3]


def test_an_untabulated_model_is_pickled_unless_its_function_has_changed(monkeypatch):
    mdp = make(priced, tabulate=False)
    pickled = pickle.dumps(mdp)
    assert digest(pickle.loads(pickled)) == digest(mdp)
    monkeypatch.setitem(globals(), "PRICE", 10.0)
    assert digest(copy.deepcopy(mdp)) == digest(mdp)
    with pytest.raises(ValueError, match="no longer computes"):
        pickle.loads(pickled)


def test_a_step_may_close_over_a_key():
    key = jax.random.key(3)
    mdp = make(lambda _, s, a, e: (1.0, jax.random.permutation(key, 3)[s], 0.0), tabulate=False)
    assert successors(jaxdp.shard(mdp)).tolist() == jax.random.permutation(key, 3).tolist()


def test_an_empty_shape_of_states_is_refused():
    with pytest.raises(ValueError, match=r"states must be a whole number .* found \[\]"):
        jaxdp.function_mdp(lambda *_: (1.0, 0, 0.0), states=[], num_actions=1, num_events=1)
