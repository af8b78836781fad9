"""Searches of a graph whose paths are too long to follow one sweep at a time."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp.episodes import graph, on_host


@pytest.mark.parametrize("seed", range(20))
def test_the_host_finds_what_the_sweeps_find(seed):
    rng, shape = np.random.default_rng(seed), (30, 2, 2)
    successors = np.clip(np.arange(30)[:, None, None] + rng.integers(-2, 3, shape), 0, 29)
    chances = np.eye(2)[0] + (rng.random(shape) < 0.3) * rng.random(shape)
    chances /= chances.sum(-1, keepdims=True)
    actions, goal = rng.random((2, 30)) < 0.9, 1.0 * (rng.random((2, 30)) < 0.02)
    targets = np.arange(30) == rng.integers(30)
    mdp, lists = jaxdp.sparse_mdp(successors, chances, 0.0), (successors, chances)
    kept, reach, behind = jax.device_get(by_sweeps(mdp, actions, goal, targets))

    lost = on_host.lose(*lists, actions, targets, ~(actions.any(0) | targets))
    np.testing.assert_array_equal(actions & ~(lost[successors] & (chances > 0)).any(-1).T, kept)
    np.testing.assert_array_equal(
        on_host.spread(*lists, np.ones_like(actions), targets, True), behind
    )
    states, action = on_host.attract(*lists, actions, goal, targets)
    np.testing.assert_array_equal(states, reach.states)
    taken, is_new = (np.arange(30), action), states & ~targets
    assert actions.T[taken][is_new].all()
    chain = successors[taken][:, None], chances[taken][:, None]
    assert on_host.spread(*chain, np.ones((1, 30), bool), targets | (goal.T[taken] > 0), True)[
        states
    ].all()


@jax.jit
def by_sweeps(mdp, actions, goal, targets):
    active = jax.numpy.bool_(True)
    return (
        graph.closed(mdp, actions, active, targets),
        graph.attract(mdp, actions, goal, targets, active),
        graph.may_reach(mdp, targets, active),
    )


@pytest.mark.exhaustive
@pytest.mark.usefixtures("on_cpu")
def test_a_long_birth_and_death_chain_in_any_numbering(monkeypatch):
    """From state s the faster action needs 2.5 s steps, far from the upper wall."""
    size, searches, lose = 20_000, [], on_host.lose
    monkeypatch.setattr(on_host, "lose", lambda *x: searches.append(x) or lose(*x))
    name = np.random.default_rng(0).permutation(size)
    place = np.argsort(name)
    successors = name[np.clip(place[:, None, None] + [[-1, 1], [-1, 1]], 0, size - 1)]
    chances = np.broadcast_to([[0.4, 0.6], [0.7, 0.3]], successors.shape)
    solution = jaxdp.solve(jaxdp.sparse_mdp(successors, chances, -1.0, terminal=place == 0), 1.0)
    assert solution.converged
    np.testing.assert_allclose(solution.value[name[:1000]], -2.5 * np.arange(1000), rtol=1e-9)
    assert searches, "the sweeps crept along the whole chain"
