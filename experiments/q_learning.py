"""Q-learning against the exact answer, and how that exposes a bug.

The planted bug bootstraps past the end of an episode, from the state where the next one starts. Its
Q table settles down just as a right one does. Only the exact answer shows where it has settled.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from matplotlib.axes import Axes

import jaxdp
from experiments.common import launch
from jaxdp.cli.config import Strict
from jaxdp.cli.display import show_table
from jaxdp.files.writing import write_picture


class Config(Strict):
    """configs/q_learning.toml."""

    slip: float
    gamma: float
    rounds: int
    steps: int


def learn(config: Config, mdp: jaxdp.MDP, has_bug: Array) -> Array:
    """The Q table after each round, from uniformly random actions."""
    begin = mdp.start.argmax().astype(jnp.int32)
    Carry = tuple[Array, Array, Array]

    def step(carry: Carry, key: Array) -> tuple[Carry, None]:
        q, visits, state = carry
        choose, move = jax.random.split(key)
        action = jax.random.randint(choose, (), 0, mdp.num_actions)
        seen = jaxdp.sample_step(mdp, state, action, move)
        following = jnp.where(seen.done, begin, seen.next_state)
        target = seen.reward + config.gamma * jnp.where(seen.done & ~has_bug, 0, q[following].max())
        visits = visits.at[state, action].add(1)
        rate = visits[state, action] ** -0.7
        q = q.at[state, action].add(rate * (target - q[state, action]))
        return (q, visits, following), None

    def one_round(carry: Carry, key: Array) -> tuple[Carry, Array]:
        carry, _ = lax.scan(step, carry, jax.random.split(key, config.steps))
        return carry, carry[0]

    zeros = jnp.zeros((mdp.num_states, mdp.num_actions))
    keys = jax.random.split(jax.random.key(0), config.rounds)
    return lax.scan(one_round, (zeros, zeros, begin), keys)[1]


Results = dict[str, tuple[np.ndarray, np.ndarray]]


def run(config: Config) -> Results:
    """For each learner, the error of its Q table and its worst regret after each round."""
    mdp = jaxdp.envs.text_map(slip=config.slip)
    exact = jaxdp.solve(mdp, config.gamma)

    @jax.jit
    def judge(has_bug: Array) -> tuple[Array | None, Array]:
        tables = learn(config, mdp, has_bug)
        found = jax.vmap(lambda q: jaxdp.compare(mdp, exact, config.gamma, q=q))(tables)
        return found.q_error, found.regret.max(1)

    return {"correct": jax.device_get(judge(False)), "with the bug": jax.device_get(judge(True))}


def show(config: Config, results: Results, out: Path) -> None:
    """Error and regret over time."""
    rows = [
        [name, f"{error[-1]:.4f}", f"{regret[-1]:.4f}"] for name, (error, regret) in results.items()
    ]
    show_table(["learner", "final error of Q", "final worst regret"], rows)

    def draw(which: int, label: str, scale: str, ax: Axes) -> None:
        for name, curves in results.items():
            steps = np.arange(1, config.rounds + 1) * config.steps
            ax.plot(steps / 1000, curves[which], label=name)
        ax.set(xlabel="thousands of steps", ylabel=label, yscale=scale)
        ax.legend()

    panels = {
        "Error": functools.partial(draw, 0, "max |Q - Q*|", "log"),
        "Regret": functools.partial(draw, 1, "worst regret of the greedy policy", "linear"),
    }
    write_picture(out / "learning.png", panels)


if __name__ == "__main__":
    launch(__file__, Config, run, show)
