"""Posterior-sampling RL (Osband, Russo and Van Roy, 2013) on RiverSwim, with exact regret.

The whole agent is one `scan` over episodes: sample a model, plan in it, act, update. It is
`vmap`ped over seeds. Beside it runs an agent that plans in its mean model, and so does not explore.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxdp
from experiments.common import launch
from experiments.river import draw_regret, river_swim
from jaxdp.cli.config import Strict
from jaxdp.cli.display import show_table


class Config(Strict):
    """configs/posterior_sampling.toml."""

    length: int
    gamma: float
    episodes: int
    steps: int
    seeds: int


def regrets(config: Config, river: jaxdp.MDP, best: Array, explores: Array, key: Array) -> Array:
    """One agent's regret at the start state in each episode."""
    shape = river.num_states, river.num_actions

    def episode(belief: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], Array]:
        counts, earned = belief
        moves_key, rewards_key, act_key = jax.random.split(key, 3)
        # Dirichlet transitions, and normal rewards with a standard normal prior.
        visits, pseudo = counts.sum(-1) + 1, counts + 1 / river.num_states
        drawn = jax.random.dirichlet(moves_key, pseudo)
        noise = jax.random.normal(rewards_key, shape)
        moves = jnp.where(explores, drawn, pseudo / visits[..., None])
        rewards = earned / visits + explores * noise / jnp.sqrt(visits)
        policy = jaxdp.solve(jaxdp.dense_mdp(moves, rewards), config.gamma).policy

        path = jaxdp.sample_trajectory(river, policy, act_key, config.steps)
        counts = counts.at[path.state, path.action, path.next_state].add(1)
        earned = earned.at[path.state, path.action].add(path.reward)
        return (counts, earned), best - jaxdp.evaluate_policy(river, policy, config.gamma).value[0]

    prior = jnp.zeros((*shape, river.num_states)), jnp.zeros(shape)
    return lax.scan(episode, prior, jax.random.split(key, config.episodes))[1]


def run(config: Config) -> dict[str, np.ndarray]:
    """Each agent's regrets, `[seeds, episodes]`."""
    river = river_swim(config.length)
    agent = functools.partial(regrets, config, river, jaxdp.solve(river, config.gamma).value[0])
    agents = jax.jit(jax.vmap(agent, (None, 0)))
    keys = jax.random.split(jax.random.key(0), config.seeds)
    return {
        "posterior sampling": np.asarray(agents(True, keys)),
        "greedy": np.asarray(agents(False, keys)),
    }


def show(config: Config, results: dict[str, np.ndarray], out: Path) -> None:
    """Cumulative regret: the mean over seeds, and the middle 80% of them."""
    rows = [
        [name, f"{r.sum(1).mean():.1f}", f"{r[:, -10:].mean():.4f}"] for name, r in results.items()
    ]
    show_table(["agent", "total regret", "regret an episode, at the end"], rows)
    totals = {name: regret.cumsum(1) for name, regret in results.items()}
    draw_regret(out, config.seeds, "episode", np.arange(1, config.episodes + 1), totals)


if __name__ == "__main__":
    launch(__file__, Config, run, show)
