"""Planners in training loops: float32, default settings, under `jit` and `vmap`, building included.

A cost is jaxdp's first call in first calls of the hand-written code.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdp
from experiments.benchmark import training_by_hand as by_hand
from experiments.benchmark.suites import Figures, Runs, once, warm
from experiments.benchmark.training_by_hand import Level
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import random_sparse


class Job(NamedTuple):
    """Two functions of one lane that give the same answer, and the arguments of all lanes."""

    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    lanes: tuple[Any, ...]


def _levels() -> Level:
    return jax.vmap(by_hand.draw_level)(jax.random.split(jax.random.key(0), 64))


def _maze(level: Level) -> jaxdp.MDP:
    states = 4, *level["walls"].shape
    return jaxdp.function_mdp(by_hand.maze_step, level, states=states, num_actions=3, num_events=1)


def mazes() -> Job:
    """The optimal values of 64 levels."""
    theirs = partial(by_hand.maze_values, gamma=0.995)
    return Job(lambda level: jaxdp.solve(_maze(level), 0.995).value, theirs, (_levels(),))


def distances() -> Job:
    """The same at gamma 1, when every step pays -1."""

    def ours(level: Level) -> Array:
        mdp = _maze(level)
        return jaxdp.solve(jaxdp.with_rewards(mdp, -jnp.ones(mdp.num_states)), 1.0).value

    return Job(ours, by_hand.maze_distances, (_levels(),))


def regret(horizon: int = 250, gamma: float = 0.995) -> Job:
    """What random policies lose on those levels, when the goal's reward shrinks with time."""

    def ours(level: Level, policy: Array) -> Array:
        mdp = _maze(level)

        def period(t: Array) -> jaxdp.MDP:
            return jaxdp.with_rewards(mdp, mdp.rewards.T * by_hand.time_penalty(t, horizon))

        return jaxdp.regret(period, policy, gamma, horizon=horizon)

    policies = jax.nn.softmax(jax.random.normal(jax.random.key(1), (64, 4 * 13 * 13, 3)))
    theirs = partial(by_hand.maze_regret, gamma=gamma, horizon=horizon)
    return Job(ours, theirs, (_levels(), policies))


def _dense(models: int, states: int, actions: int, seed: int = 0) -> tuple[Array, Array]:
    rng, shape = np.random.default_rng(seed), (models, states, actions)
    return jnp.asarray(rng.dirichlet(np.ones(states), shape)), jnp.asarray(rng.random(shape))


def _value(transitions: Array, rewards: Array, policy: Array, gamma: float) -> Array:
    return jaxdp.evaluate_policy(jaxdp.dense_mdp(transitions, rewards), policy, gamma).value


def gradient(states: int) -> Job:
    """The exact policy gradient of 64 dense models."""

    def gradient_by(value: Callable[..., Array]) -> Callable[..., Array]:
        return jax.grad(lambda logits, *model: value(*model, jax.nn.softmax(logits), 0.95).mean())

    logits = jax.random.normal(jax.random.key(0), (64, states, 5))
    lanes = logits, *_dense(64, states, 5)
    return Job(gradient_by(_value), gradient_by(by_hand.policy_value), lanes)


def design(gamma: float = 0.95, temperature: float = 0.1) -> Job:
    """The gradient, by a learned model, of the true return of that model's soft policy."""

    def soft_policy(transitions: Array, rewards: Array, gamma: float, temperature: float) -> Array:
        mdp = jaxdp.dense_mdp(transitions, rewards)
        return jaxdp.solve(mdp, gamma, temperature=temperature).policy

    def gradient_by(plan: Callable[..., Array], value: Callable[..., Array]) -> Any:
        def earned(learned: tuple[Array, Array], *truth: Array) -> Array:
            policy = plan(jax.nn.softmax(learned[0]), learned[1], gamma, temperature)
            return value(*truth, policy, gamma).mean()

        return jax.grad(earned)

    transitions, rewards = _dense(16, 50, 5, seed=1)
    lanes = (jnp.log(transitions), rewards), *_dense(16, 50, 5)
    theirs = gradient_by(by_hand.soft_policy, by_hand.policy_value)
    return Job(gradient_by(soft_policy, _value), theirs, lanes)


def episodes(horizon: int = 20) -> Job:
    """Posterior sampling in RiverSwim: plan in 1,024 drawn models, act, and find the regret."""
    river = jaxdp.envs.river_swim(20, bank_reward=0.005, source_reward=1.0)
    transitions, rewards = map(jnp.asarray, jaxdp.to_dense(river))

    # The two draw their paths differently, so only the regrets can be compared.
    def ours(drawn: Array, key: Array) -> tuple[Array, Array]:
        truth = jaxdp.dense_mdp(transitions, rewards)
        plan = jaxdp.backward_induction(jaxdp.dense_mdp(drawn, rewards), horizon).policy
        path = jaxdp.sample_trajectory(truth, plan, key, horizon).next_state
        return path, jaxdp.regret(truth, plan, 1.0, horizon=horizon)[0]

    drawn = np.random.default_rng(0).gamma(0.05 + 20 * transitions, size=(1024, *transitions.shape))
    lanes = (
        jnp.asarray(drawn / drawn.sum(-1, keepdims=True)),
        jax.random.split(jax.random.key(0), 1024),
    )
    return Job(ours, partial(by_hand.sampled_episode, transitions, rewards, horizon=horizon), lanes)


def _lists(states: int) -> tuple[Array, Array, Array]:
    successors, chances, rewards = random_sparse(states, 4, 3)
    return jnp.asarray(successors), jnp.asarray(chances), jnp.asarray(rewards)


def inverse_rl(horizon: int = 40) -> Job:
    """The gradient of demonstrations' likelihood under maximum causal entropy, for 32 rewards."""
    successors, chances, _ = _lists(400)
    counts = jax.random.uniform(jax.random.key(0), (horizon, 400, 4))

    def soft_plan(successors: Array, chances: Array, rewards: Array, horizon: int) -> Array:
        mdp = jaxdp.sparse_mdp(successors, chances, rewards)
        return jaxdp.backward_induction(mdp, horizon, temperature=1.0).policy

    def gradient_by(plan: Callable[..., Array]) -> Any:
        return jax.grad(lambda x: (counts * jnp.log(plan(successors, chances, x, horizon))).sum())

    lanes = (jax.random.normal(jax.random.key(1), (32, 400)),)
    return Job(gradient_by(soft_plan), gradient_by(by_hand.soft_plan), lanes)


def mirror_descent(gamma: float = 0.99) -> Job:
    """The action values that one step of policy mirror descent needs, for 64 policies."""
    lists = _lists(150)

    def ours(policy: Array) -> Array:
        mdp = jaxdp.sparse_mdp(*lists)
        return jaxdp.q_values(mdp, jaxdp.evaluate_policy(mdp, policy, gamma).value, gamma)

    policies = jax.nn.softmax(jax.random.normal(jax.random.key(0), (64, 150, 4)))
    return Job(ours, partial(by_hand.policy_q, *lists, gamma=gamma), (policies,))


def bonuses(gamma: float = 0.95) -> Job:
    """Optimistic planning from counts, as in MBIE-EB, for 256 learners in 40 states."""

    def values(transitions: Array, rewards: Array, gamma: float) -> Array:
        return jaxdp.solve(jaxdp.dense_mdp(transitions, rewards), gamma).value

    def plan_by(solve: Callable[..., Array], counts: Array, rewards: Array) -> Array:
        visits = counts.sum(-1)
        return solve(counts / visits[..., None], rewards + visits**-0.5, gamma)

    transitions, rewards = _dense(256, 40, 4)
    counts = jax.random.poisson(jax.random.key(0), 400 * transitions**2) + 1 / 40
    return Job(
        partial(plan_by, values), partial(plan_by, by_hand.optimal_values), (counts, rewards)
    )


JOBS: dict[str, Callable[[], Job]] = {
    "mazes": mazes,
    "distances": distances,
    "regret": regret,
    "gradient-20": partial(gradient, 20),
    "gradient-200": partial(gradient, 200),
    "design": design,
    "episodes": episodes,
    "inverse RL": inverse_rl,
    "mirror descent": mirror_descent,
    "bonuses": bonuses,
}


def race(name: str) -> Figures:
    """Both times and the two ratios, once the answers agree to a thousandth of the largest."""
    with jax.enable_x64(False):
        job = JOBS[name]()
        ours, theirs = (partial(jax.jit(jax.vmap(f)), *job.lanes) for f in job[:2])
        (their_first, expected), (first, found) = once(theirs), once(ours)
        for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            if y.dtype == np.float32:
                size = np.abs(y[np.isfinite(y)]).max()
                np.testing.assert_allclose(x, y, rtol=0, atol=1e-3 * size, equal_nan=False)
        later, their_later = warm(ours), warm(theirs)
    return {
        name: f"warm {seconds(later)}, by hand {seconds(their_later)}: {their_later / later:.2g}x; "
        f"first call {seconds(first)}, by hand {seconds(their_first)}: "
        f"cost {first / their_first:.1f}"
    }


def kernels() -> Figures:
    """Compiling takes about the same time for each kernel."""

    def grid(side: int, slip: Array) -> jaxdp.MDP:
        return jaxdp.envs.gridworld(side, side, slip=slip)

    def soft(*model: Array) -> Array:
        return jaxdp.solve(jaxdp.dense_mdp(*model), 0.95, temperature=0.1).value.sum()

    with jax.enable_x64(False):
        model, settings = [x[0] for x in _dense(1, 30, 4)], jnp.linspace(0.1, 0.9, 16)
        programs: dict[str, tuple[Any, Any]] = {
            "solve, 30 dense states": (lambda *x: jaxdp.solve(jaxdp.dense_mdp(*x), 0.95), model),
            "solve, a 20x20 grid": (lambda slip: jaxdp.solve(grid(20, slip), 0.99), [0.1]),
            "the gradient of a soft solve": (jax.grad(soft, (0, 1)), model),
            "vmap over gamma and slip": (
                jax.vmap(lambda gamma, slip: jaxdp.value_iteration(grid(8, slip), gamma).value),
                [settings, settings],
            ),
        }
        texts = {
            name: jax.jit(f).lower(*x).compile().as_text() or ""
            for name, (f, x) in programs.items()
        }
    return {f"kernels of {n}": str(len(re.findall(r" fusion\(", x))) for n, x in texts.items()}


RUNS: Runs = [*(partial(race, name) for name in JOBS), kernels]
