"""Maximum-entropy inverse RL: recover a grid's rewards from demonstrations, through the solver."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from matplotlib.axes import Axes

import jaxdp
from experiments.common import launch
from jaxdp import plot
from jaxdp.cli.config import Strict
from jaxdp.cli.display import say
from jaxdp.files.writing import write_picture


class Config(Strict):
    """configs/inverse_rl.toml."""

    rewards: list[list[float]]
    slip: float
    gamma: float
    temperature: float
    demonstrations: int
    steps: int
    updates: int
    learning_rate: float


class Results(NamedTuple):
    """Rewards have mean 0: with no terminal state, a constant added to them changes no policy."""

    true: np.ndarray
    learned: np.ndarray
    losses: np.ndarray


def world(config: Config, rewards: Any) -> jaxdp.MDP:
    """A grid with these rewards, no end, and a uniform start."""
    return jaxdp.envs.gridworld(
        *rewards.shape, slip=config.slip, rewards=rewards, terminal=np.zeros(rewards.shape, bool),
        start=np.full(rewards.size, 1 / rewards.size),
    )  # fmt: skip


def run(config: Config) -> Results:
    """Maximise the likelihood of the demonstrated actions under the soft-optimal policy."""
    true = np.array(config.rewards)
    plan = functools.partial(jaxdp.solve, gamma=config.gamma, temperature=config.temperature)
    real = world(config, true)
    demonstrate = functools.partial(
        jaxdp.sample_trajectory, real, plan(real).policy, steps=config.steps
    )
    paths = jax.vmap(demonstrate)(jax.random.split(jax.random.key(0), config.demonstrations))

    def loss(rewards: Array) -> Array:
        grid = world(config, rewards)
        log_policy = jaxdp.log_policy(grid, plan(grid).value, config.gamma, config.temperature)
        return -log_policy[paths.state, paths.action].mean()

    optimiser = optax.adam(config.learning_rate)

    def update(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], Array]:
        rewards, state = carry
        value, gradient = jax.value_and_grad(loss)(rewards)
        change, state = optimiser.update(gradient, state)
        return (optax.apply_updates(rewards, change), state), value

    guess = jnp.zeros(true.shape)
    (learned, _), losses = lax.scan(update, (guess, optimiser.init(guess)), length=config.updates)
    return Results(true - true.mean(), np.asarray(learned - learned.mean()), np.asarray(losses))


def show(config: Config, results: Results, out: Path) -> None:
    """The true and the recovered rewards, and the loss."""
    true, learned, losses = results
    correlation = np.corrcoef(true.ravel(), learned.ravel())[0, 1]
    say(f"Correlation of true and recovered rewards: {correlation:.4f}")
    say(f"Largest error of a reward: {np.abs(true - learned).max():.3f}")
    draw = functools.partial(
        plot.grid, world(config, true), limits=(true.min(), true.max()), colorbar=False
    )

    def draw_loss(ax: Axes) -> None:
        ax.plot(losses)
        ax.set(xlabel="update", ylabel="negative log-likelihood of an action")

    panels = {
        "True rewards": functools.partial(draw, true.round(2)),
        "Recovered": functools.partial(draw, learned.round(2)),
        "Loss": draw_loss,
    }
    write_picture(out / "rewards.png", panels, size=(4.4, 4.0))


if __name__ == "__main__":
    launch(__file__, Config, run, show)
