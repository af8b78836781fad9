"""Terminal states, their rewards, and rows that may end."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxdp
from jaxdp import reference

# A corridor between a pit and a goal. Action 0 goes left, and action 1 right.
NEXT = np.clip(np.arange(4)[:, None] + [-1, 1], 0, 3)
P, R, ENDS = np.eye(4)[NEXT], np.array([-5, -0.1, -0.1, 7]), np.array([True, False, False, True])
CONSTRUCTORS = {
    "dense": lambda *args, **options: jaxdp.dense_mdp(P, *args, **options),
    "sparse": lambda *args, **options: jaxdp.sparse_mdp(
        NEXT[..., None], np.ones((4, 2, 1)), *args, **options
    ),
    "scipy": lambda *args, **options: jaxdp.from_scipy(
        [sparse.csr_array(P[:, a]) for a in range(2)], *args, **options
    ),
}
each_constructor = pytest.mark.parametrize("make", CONSTRUCTORS.values(), ids=CONSTRUCTORS)


def values(mdp, gamma):
    return reference.policy_iteration(*jaxdp.to_dense(mdp), gamma)[0]


@each_constructor
def test_a_terminal_state_pays_its_reward_or_is_worth_nothing_as_asked(make):
    paying = make(R, terminal=ENDS, pay_terminal=True, action_mask=~np.c_[ENDS, ENDS])
    np.testing.assert_allclose(values(paying, 0.5), [-5, -0.1 + 3.4 / 2, -0.1 + 7 / 2, 7])
    silent = make(R, terminal=ENDS, pay_terminal=False)
    np.testing.assert_allclose(values(silent, 0.5), [0, -0.1, -0.1, 0])


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_the_last_step_is_solved_and_sampled(kind):
    mdp = CONSTRUCTORS[kind](R, terminal=ENDS, pay_terminal=True, start=2)
    np.testing.assert_allclose(jaxdp.policy_iteration(mdp, 1.0).value, [-5, 6.8, 6.9, 7])
    path = jaxdp.sample_trajectory(mdp, [1, 1, 1, 1], jax.random.key(0), 3)
    assert path.reward.tolist() == [-0.1, 7, 0]
    assert (path.done.tolist(), path.live.tolist()) == ([False, True, True], [True, True, False])


@each_constructor
def test_a_terminal_reward_is_not_dropped_unasked(make):
    with pytest.raises(ValueError, match=r"terminal state 0 the reward -5.*pay_terminal=True"):
        make(R, terminal=ENDS)
    with pytest.raises(ValueError, match=r"traced.*pay_terminal=True"):
        jax.eval_shape(lambda rewards: make(rewards, terminal=ENDS), R)
    with pytest.raises(ValueError, match="pay_terminal must be True or False"):
        make(R, terminal=ENDS, pay_terminal="yes")
    for harmless in (-1, [-1, -1, -1, -1], [0, -1, -1, 0]):
        assert make(harmless, terminal=ENDS).rewards[0].tolist() == [0, -1, -1, 0]


@each_constructor
def test_a_paid_terminal_reward_is_checked_and_differentiated(make):
    with pytest.raises(ValueError, match="nan at state 3"):
        make([0, 0, 0, np.nan], terminal=ENDS, pay_terminal=True)
    slope = jax.jit(jax.grad(lambda r: make(r, terminal=ENDS, pay_terminal=True).rewards[0].sum()))
    assert slope(R).tolist() == [1, 1, 1, 1]


def test_a_traced_terminal_state_with_a_reward_spoils_its_lane():
    build = jax.jit(jax.vmap(lambda ends: jaxdp.dense_mdp(P, [0, -1, -1, 7], terminal=ends).valid))
    assert build(np.array([[True, False, False, False], ENDS])).tolist() == [True, False]


def test_rewards_by_transition_leave_nothing_for_a_terminal_state_to_pay():
    with pytest.raises(ValueError, match=r"needs rewards \[S\] or \[S, A\]"):
        jaxdp.dense_mdp(P, P, terminal=ENDS, pay_terminal=True)


def test_flat_lists_with_terminal_refuse_any_other_state_without_rows():
    entries = [0, 0, 1], [0, 0, 0], [1, 2, 1], [0.5, 0.5, 0.3], [1.0, 1.0, 9.0]
    mdp = jaxdp.from_transitions(*entries, terminal=[False, True, True, True])
    assert mdp.terminal.tolist() == [False, True, True, True]
    assert mdp.rewards.tolist() == [[1, 0, 0, 0]]
    with pytest.raises(ValueError, match=r"state 2 has no transitions.*terminal"):
        jaxdp.from_transitions(*entries, terminal=[False, True, False])


def test_what_to_dense_returns_is_a_model_that_may_end():
    arrays = jaxdp.to_dense(jaxdp.from_gymnasium(gymnasium.make("FrozenLake-v1")))
    with pytest.raises(ValueError, match=r"sum to 0\.6+7, not 1.*may_end=True"):
        jaxdp.dense_mdp(*arrays)
    mdp = jaxdp.dense_mdp(*arrays, may_end=True)
    np.testing.assert_allclose(mdp.ending.T, 1 - arrays[0].sum(-1), atol=1e-15)
    assert jaxdp.policy_iteration(mdp, 1.0).value[0] == pytest.approx(14 / 17, abs=1e-6)


def test_only_a_real_lack_is_a_chance_of_ending():
    def ending(*row):
        return jaxdp.dense_mdp(np.tile(row, (3, 1, 1)), 1.0, may_end=True).ending[0, 0]

    assert ending(0.7, 0.2, 0.1) == 0 < 1 - (0.7 + 0.2 + 0.1)
    assert ending(0.5, 0.5 + 1e-6, 0) == 0
    assert ending(0.5, 0.5 - 2**-30, 0) == 2**-30
    with pytest.raises(ValueError, match=r"sum to 1\.1, more than 1"):
        ending(0.5, 0.6, 0)


def test_a_full_row_has_the_slope_of_one_that_begins_to_end():
    def masses(stay):
        mdp = jaxdp.dense_mdp(stay.reshape(1, 1, 1), 1.0, may_end=True)
        return jnp.stack([mdp.matrix[0, 0], mdp.ending[0, 0]])

    slopes = jax.jit(jax.vmap(jax.jacfwd(masses)))(np.array([0.5, 1.0]))
    assert slopes.tolist() == [[1, -1], [1, -1]]
