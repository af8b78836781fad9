"""A model given by its expectation gives what the same model does when multiplied out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import Status, reference
from jaxdp.average import bounds

slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
ACTIONS = 3


def expect(logits, value):
    """The action steers the first coordinate, and the second moves by itself."""
    steered, own = (jax.nn.softmax(x) for x in logits)
    return jnp.einsum("iaj,jz->iza", steered, value @ own.T)


def inputs(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(rows, ACTIONS, rows)), rng.normal(size=(columns, columns))
    rewards = rng.normal(size=(rows, columns, ACTIONS))
    rewards[0, 1, 0] = -np.inf
    return jax.tree.map(lambda x: 2 * x, logits), rewards


def as_operator(logits, rewards, terminal=None):
    return jaxdp.operator_mdp(expect, logits, rewards=rewards, terminal=terminal)


def multiplied_out(logits, rewards, terminal=None):
    size = rewards[..., 0].size
    transitions = jnp.einsum("iaj,zy->izajy", *map(jax.nn.softmax, logits))
    terminal = None if terminal is None else terminal.ravel()
    return jaxdp.dense_mdp(
        transitions.reshape(size, -1, size), rewards.reshape(size, -1), terminal=terminal
    )


def some_policy(mdp):
    return np.tile([0.0, 0.25, 0.75], (mdp.num_states, 1))


def answer(solution):
    return solution.value, solution.policy, solution.status, solution.gains


def constrained(mdp):
    costs = np.tile([1.0, 0.0, 2.0], (mdp.num_states, 1))
    found = jaxdp.solve_constrained(mdp, 0.9, costs=costs, budget=3.0)
    return found.value, found.multiplier


CALLS = {
    "solve": lambda mdp: answer(jaxdp.solve(mdp, 0.9)),
    "soft": lambda mdp: answer(jaxdp.solve(mdp, 0.9, temperature=0.5)),
    "policy iteration": lambda mdp: answer(jaxdp.policy_iteration(mdp, 0.9999)),
    "modified": lambda mdp: answer(jaxdp.modified_policy_iteration(mdp, 0.9)),
    "in place": lambda mdp: answer(jaxdp.value_iteration(mdp, 0.9, update="gauss_seidel")),
    "stationary": lambda mdp: jaxdp.stationary_distribution(mdp, some_policy(mdp)),
    "occupancy": lambda mdp: jaxdp.occupancy(mdp, some_policy(mdp), 0.9),
    "plan": lambda mdp: answer(jaxdp.backward_induction(mdp, 4)),
    "average": lambda mdp: answer(jaxdp.average_reward(mdp)),
    "constrained": constrained,
    "successors": lambda mdp: jaxdp.successor_representation(mdp, some_policy(mdp), 0.9),
}


def assert_same(ours, theirs, tol=2e-6):
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert not np.isnan(x).any()
        np.testing.assert_allclose(x, y, rtol=tol, atol=tol)


@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, (4, 3)) for name in CALLS] + [slow(name, (20, 9)) for name in ("solve", "average")],
)
@pytest.mark.one_in(5)
def test_every_criterion_agrees_with_the_dense_model(name, shape):
    given = inputs(*shape)
    assert_same(CALLS[name](as_operator(*given)), CALLS[name](multiplied_out(*given)))


@pytest.mark.exhaustive
def test_episodes_at_gamma_one():
    logits, rewards = inputs(4, 3)
    given = logits, -abs(rewards), np.arange(12).reshape(4, 3) == 7
    ours, theirs = (jaxdp.solve(build(*given), 1.0) for build in (as_operator, multiplied_out))
    assert ours.converged
    assert_same(answer(ours), answer(theirs))


@pytest.mark.parametrize(
    ("transform", "read"),
    [
        (jax.grad, lambda mdp: jaxdp.solve(mdp, 0.9).value[1]),
        slow(jax.hessian, lambda mdp: jaxdp.solve(mdp, 0.9, temperature=1.0).policy[1, 2]),
        slow(jax.grad, lambda mdp: jaxdp.average_reward(mdp).gain),
    ],
)
def test_derivatives_agree_with_the_dense_model(transform, read):
    (steered, own), rewards = inputs(3, 2)

    def derivative(build):
        return transform(lambda x: read(build((x[0] * steered, x[1] * own), x[2] + rewards)))

    at = np.array([1.0, 0.5, 0.1])
    ours, theirs = (jax.jit(derivative(build))(at) for build in (as_operator, multiplied_out))
    assert abs(theirs).max() > 1e-3
    assert_same(ours, theirs)


def of_matrix(transitions, rewards, **options):
    return jaxdp.operator_mdp(lambda p, v: p @ v, transitions, rewards=rewards, **options)


@pytest.mark.exhaustive
def test_several_closed_classes():
    successors = np.array([[1, 3], [2, 2], [1, 1], [4, 3], [3, 4], [0, 5]])
    rewards = np.array([[9.0, 0], [1, 0], [2, 0], [5, 2], [0, 1], [0, -1]])
    mdp = of_matrix(np.eye(6)[successors], rewards)
    solution = jaxdp.average_reward(mdp)
    assert solution.converged
    assert_same(solution.gains, np.array([2.5, 1.5, 1.5, 2.5, 2.5, 2.5]))
    shares = jaxdp.stationary_distribution(mdp, [0] * 6, start=[0.5, 0, 0, 0.5, 0, 0])
    assert_same(shares, np.array([0, 1, 1, 1, 1, 0]) / 4)


@pytest.mark.exhaustive
def test_a_bound_on_the_gains_covers_a_better_action_that_stays_level():
    rewards = np.array([[0.0, 0], [1, 2], [5, 5]])
    mdp = of_matrix(np.eye(3)[:, None].repeat(2, 1), rewards)
    policy, gains = jnp.zeros(3, jnp.int32), jnp.asarray(rewards[:, 0])
    bound = jax.jit(bounds.bound_each)(mdp, policy, gains, rewards.T, True)
    assert_same(bound, rewards.max(1))


def test_max_terms_replaces_the_count_from_the_trace():
    def spread(_, value):
        return jax.ops.segment_sum(value, np.arange(500), 500)[:, None]

    counted, told = (
        jaxdp.operator_mdp(spread, rewards=np.ones((500, 1)), max_terms=n) for n in (None, 1)
    )
    assert counted.relative_error > 100 * told.relative_error


@pytest.mark.parametrize("mass", [1 + 1e-6, 0.75])
def test_rows_are_scaled_unless_they_may_end(mass):
    rng = np.random.default_rng(1)
    transitions, rewards = rng.dirichlet(np.ones(5), (5, 2)), rng.random((5, 2))
    mdp = of_matrix(mass * transitions, rewards, may_end=mass < 1)
    np.testing.assert_allclose(jaxdp.to_dense(mdp)[0], min(mass, 1) * transitions, rtol=1e-14)
    np.testing.assert_allclose(mdp.ending, max(1 - mass, 0), atol=1e-14)


def test_a_row_that_many_states_share_is_scaled_and_checked_for_each():
    def build(rows, **options):
        def choose(rows, value):
            return jnp.broadcast_to(rows @ value, (3, 2))

        return jaxdp.operator_mdp(choose, rows, rewards=np.ones((3, 2)), **options)

    rows, mask = np.array([[0.5, 0.5, 0], [0.25, 0, 0.75]]), np.array([[1, 0], [1, 1], [1, 1]])
    mdp = build(rows * (1 + 1e-6), action_mask=mask, terminal=[0, 0, 1])
    expected = np.array([rows * [[1], [0]], rows, 0 * rows])
    np.testing.assert_allclose(jaxdp.to_dense(mdp)[0], expected, rtol=1e-14)
    with pytest.raises(ValueError, match="negative weight at state 1, action 1"):
        build(rows + np.array([[0, 0, 0], [1, -1, 0]]), action_mask=mask)


def test_float32_converges_with_a_true_bound():
    rng = np.random.default_rng(2)
    transitions = rng.dirichlet(np.ones(80), (80, 2)).astype(np.float32)
    rewards = rng.random((80, 2), np.float32)
    solution = jaxdp.solve(of_matrix(transitions, rewards), 0.999)
    wide = transitions.astype(float)
    wide /= wide.sum(-1, keepdims=True)
    exact, _ = reference.policy_iteration(wide, rewards.astype(float), 0.999)
    assert solution.converged
    assert abs(solution.value - exact).max() <= solution.error_bound


def test_single_transitions_are_computed_when_asked_for(tmp_path):
    given = inputs(3, 2)
    mdp, dense = as_operator(*given), jaxdp.to_dense(multiplied_out(*given))
    *lists, done = jaxdp.to_sparse(mdp)
    jaxdp.save(tmp_path / "model.npz", mdp)
    for copy in (jaxdp.sparse_mdp(*lists, done=done), jaxdp.load(tmp_path / "model.npz").mdp):
        assert_same(jaxdp.to_dense(copy), dense, 1e-12)


def test_a_mean_over_many_states_does_not_hide_a_forbidden_one():
    def redraw(stay, value):
        return (stay @ value.mean(1))[:, None, None] * jnp.ones((2, 50, 1))

    mdp = jaxdp.operator_mdp(redraw, np.eye(2), rewards=np.ones((2, 50, 1)))
    final = np.repeat([-np.inf, 0], 50)
    np.testing.assert_array_equal(jaxdp.q_values(mdp, final, 0.5)[:, 0], final + 1)


def shifted(value):
    return jnp.roll(value, 1)


@pytest.mark.parametrize("size", [6, 20_000])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v: 1.5 * v - 0.5 * shifted(v), "negative weight at state 0, action 0"),
        (lambda v: 0.5 * v, r"state 0, action 0 sum to 0.5, not 1.*may_end=True"),
        (lambda v: jnp.maximum(v, shifted(v)), "must be linear"),
        (lambda v: jnp.clip(v, -1e30, 1e30), "must be linear"),
        (lambda v: 0.5 * v + 0.5, "not linear at state 0"),
        (jax.lax.stop_gradient, "not linear at state 0"),
        (lambda v: v * jnp.nan, "must be finite"),
        (lambda v: jnp.fft.ifft(jnp.fft.fft(v)).real, "Fourier"),
        (lambda v: v.astype(np.float32), "must return float64"),
        (lambda v: v.astype(np.float32).astype(v.dtype), "rounds .* to float32"),
        (lambda v: v[1:], "shape of rewards"),
    ],
)
def test_a_function_that_is_no_expectation_is_refused(function, message, size):
    with pytest.raises(ValueError, match=message):
        jaxdp.operator_mdp(lambda _, v: function(v)[:, None], rewards=np.zeros((size, 1)))


def test_one_negative_weight_in_a_small_model_is_found():
    transitions = np.full((40, 2, 40), 1 / 40)
    transitions[17, 1, :2] = -1e-9, 2 / 40 + 1e-9
    with pytest.raises(ValueError, match="negative weight at state 17, action 1"):
        of_matrix(transitions, np.zeros((40, 2)))
    assert of_matrix(transitions, np.zeros((40, 2)), action_mask=transitions.min(-1) >= 0).valid


def test_bad_traced_weights_spoil_only_their_own_lane():
    def solve(p):
        mix = lambda p, v: (p * v + (1 - p) * shifted(v))[:, None]  # noqa: E731
        return jaxdp.backward_induction(jaxdp.operator_mdp(mix, p, rewards=np.ones((4, 1))), 2)

    found = jax.vmap(solve)(np.array([0.5, 1.5]))
    assert found.status.tolist() == [Status.CONVERGED, Status.INVALID_INPUT]
    assert found.value[0, 0].tolist() == [2, 2, 2, 2]


@jaxdp.model
class Jump(jaxdp.MDP):
    """Action a leads to state a. It has only the three members that a model needs."""

    rewards: jax.Array
    ending = property(lambda self: jnp.zeros_like(self.rewards))

    def expect(self, value):
        return jnp.broadcast_to(value[:, None], self.rewards.shape)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("on_cpu")
def test_a_users_own_kind_of_model_needs_only_a_few_tables():
    mdp = Jump(jnp.asarray(np.random.default_rng(0).random((700, 700))))
    program = jax.jit(lambda mdp: jaxdp.solve(mdp, 0.99)).lower(mdp).compile()
    assert program.memory_analysis().temp_size_in_bytes < 30 * mdp.rewards.nbytes
    assert program(mdp).converged


def stay(_, state, action, event):
    return 1.0, state, 0.0


@pytest.mark.parametrize(
    "build",
    [
        functools.partial(jaxdp.function_mdp, stay, states=(3, 4), num_actions=1, num_events=1),
        functools.partial(jaxdp.staged_mdp, lambda _, s, a: (s, 0.0), states=(3, 4), num_actions=1),
        functools.partial(
            jaxdp.operator_mdp, lambda _, v: v[..., None], rewards=np.ones((3, 4, 1))
        ),
        functools.partial(jaxdp.envs.gridworld, 3, 4),
    ],
)
def test_start_may_be_coordinates(build):
    expected = np.arange(12) == 9
    for start in ((2, 1), 9, 1.0 * expected, expected.reshape(3, 4)):
        np.testing.assert_array_equal(build(start=start).start, expected)
    np.testing.assert_array_equal(jax.jit(lambda x: build(start=(x, 1)).start)(2), expected)
    with pytest.raises(ValueError, match=r"coordinates \[1 4\], outside the states \(3, 4\)"):
        build(start=(1, 4))
    with pytest.raises(ValueError, match="coordinates must be integers"):
        build(start=(0.5, 0.5))


def test_interpolation_is_linear_though_it_may_test_for_nan():
    def expect(shift, value):
        later = jnp.interp(np.arange(3.0) + shift, np.arange(3.0), value)
        return jnp.where(jnp.isnan(later), 0, later)[:, None]

    def start_value(shift):
        mdp = jaxdp.operator_mdp(expect, shift, rewards=np.array([[0.0], [1.0], [0.0]]))
        return jaxdp.solve(mdp, 0.5).value[0]

    # With p the shift, V(1) = 2 / (1 + p) and V(0) = 2 p / (1 + p)^2.
    value, slope = jax.jit(jax.value_and_grad(start_value))(0.25)
    assert (value, slope) == pytest.approx((0.5 / 1.25**2, 1.5 / 1.25**3))
