"""UCRL2 (Jaksch, Ortner and Auer, 2010) on RiverSwim, beside posterior sampling.

Each agent is one `scan` over episodes, `vmap`ped over seeds. An episode plans for the average
reward, and follows that policy until the visits to some state and action have doubled. A step's
regret is its action's exact gap under the true model's bias, so it has no noise from the rewards.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxdp
from experiments.common import launch
from experiments.river import draw_regret, river_swim
from jaxdp.cli.config import Strict
from jaxdp.cli.display import show_table

CHECKPOINTS = 100


class Config(Strict):
    """configs/optimism.toml."""

    length: int
    steps: int
    seeds: int
    delta: float
    width: float


class Agent(NamedTuple):
    """Where an agent is, what it has seen, and the regret in each stretch of the run."""

    time: Array
    state: Array
    counts: Array
    earned: Array
    regrets: Array


def optimistic(config: Config, agent: Agent, key: Array) -> jaxdp.MDP:
    """Every model that the data leave plausible, of which the planner takes the best."""
    states, actions, _ = agent.counts.shape
    seen = agent.counts.sum(-1)
    visits, odds = jnp.maximum(seen, 1), 2 * actions * (agent.time + 1) / config.delta
    moves = jnp.where(seen[..., None] > 0, agent.counts / visits[..., None], 1 / states)
    bonus = config.width * jnp.sqrt(3.5 * jnp.log(states * odds) / visits)
    radius = config.width * jnp.sqrt(14 * states * jnp.log(odds) / visits)
    mean = jaxdp.dense_mdp(moves, jnp.minimum(agent.earned / visits + bonus, 1))
    return jaxdp.robust_mdp(mean, radius, optimistic=True, keep_support=False)


def sampled(config: Config, agent: Agent, key: Array) -> jaxdp.MDP:
    """One model from the posterior: Dirichlet transitions, and normal rewards."""
    moves_key, rewards_key = jax.random.split(key)
    visits = agent.counts.sum(-1) + 1
    noise = jax.random.normal(rewards_key, visits.shape) / jnp.sqrt(visits)
    moves = jax.random.dirichlet(moves_key, agent.counts + 1)
    return jaxdp.dense_mdp(moves, agent.earned / visits + noise)


def regrets(
    config: Config, river: jaxdp.MDP, gaps: Array, believe: Callable[..., jaxdp.MDP], key: Array
) -> Array:
    """One agent's cumulative regret at each checkpoint, or NaN if one of its plans failed."""

    def episode(begin: Agent, key: Array) -> tuple[Agent, Array]:
        model_key, act_key = jax.random.split(key)
        plan = jaxdp.average_reward(believe(config, begin, model_key))
        seen = begin.counts.sum(-1)
        limits = seen + jnp.maximum(seen, 1)

        def goes_on(agent: Agent) -> Array:
            pair = agent.state, plan.policy[agent.state]
            return (agent.time < config.steps) & (agent.counts[pair].sum() < limits[pair])

        def act(agent: Agent) -> Agent:
            pair = agent.state, plan.policy[agent.state]
            step = jaxdp.sample_step(river, *pair, jax.random.fold_in(act_key, agent.time))
            return Agent(
                agent.time + 1,
                step.next_state,
                agent.counts.at[*pair, step.next_state].add(1),
                agent.earned.at[pair].add(step.reward),
                agent.regrets.at[agent.time * CHECKPOINTS // config.steps].add(gaps[pair]),
            )

        return lax.while_loop(goes_on, act, begin), plan.converged

    # Each episode but the last doubles a count, which limits their number.
    episodes = math.ceil(gaps.size * math.log2(8 * max(config.steps / gaps.size, 1)))
    counts = jnp.zeros((*gaps.shape, river.num_states))
    first = Agent(jnp.array(0), jnp.int32(0), counts, counts.sum(-1), jnp.zeros(CHECKPOINTS))
    last, converged = lax.scan(episode, first, jax.random.split(key, episodes))
    return jnp.where(converged.all(), last.regrets.cumsum(), jnp.nan)


def run(config: Config) -> dict[str, np.ndarray]:
    """Each agent's cumulative regrets, `[seeds, CHECKPOINTS]`."""
    river = river_swim(config.length)
    q = jaxdp.q_values(river, jaxdp.average_reward(river).value, 1.0)
    agent = functools.partial(regrets, config, river, q.max(1, keepdims=True) - q)
    keys = jax.random.split(jax.random.key(0), config.seeds)
    return {
        name: np.asarray(jax.jit(jax.vmap(functools.partial(agent, believe)))(keys))
        for name, believe in (("UCRL2", optimistic), ("posterior sampling", sampled))
    }


def show(config: Config, results: dict[str, np.ndarray], out: Path) -> None:
    """Cumulative regret: the mean over seeds, and the middle 80% of them."""
    half = CHECKPOINTS // 2 - 1
    rows = [
        [name, f"{r[:, half].mean():.0f}", f"{(r[:, -1] - r[:, half]).mean():.0f}"]
        for name, r in results.items()
    ]
    show_table(["agent", "regret in the first half", "in the second"], rows)
    times = np.arange(1, CHECKPOINTS + 1) * config.steps / CHECKPOINTS
    draw_regret(out, config.seeds, "step", times, results)


if __name__ == "__main__":
    launch(__file__, Config, run, show)
