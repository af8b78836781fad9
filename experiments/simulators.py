"""Which real environments have an exact model, with its states and the CPU seconds to find it.

`python -m experiments.simulators [NAME ...]` prints the manual's table. It needs the `simulators`
extra. Each environment gets a process of its own, so the seconds include all compiling.
"""

import functools
import re
import subprocess
import sys
import time
from typing import Any

import gymnasium
import gymnax
import jax
import navix
import numpy as np

import jaxdp

SAMPLES = 1000
GYMNAX = [
    *(f"{name}-bsuite" for name in ("Catch", "DeepSea", "DiscountingChain", "MemoryChain")),
    *("SimpleBandit-bsuite", "Pong-misc"),
]
SAMPLED = [
    "UmbrellaChain-bsuite",
    *(f"{name}-misc" for name in ("FrozenLake", "FourRooms", "MetaMaze")),
    *(f"{name}Bandit-misc" for name in ("Bernoulli", "Gaussian")),
]
REFUSED = [
    "Snake-misc",
    *(
        f"{name}-MinAtar"
        for name in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
    ),
    *("CartPole-v1", "Pendulum-v1"),
]
NAVIX = "Navix-DoorKey-5x5-v0"
MINIGRID = [f"MiniGrid-{name}-v0" for name in ("Empty-5x5", "DoorKey-5x5", "FourRooms")]


def explore_navix(env: Any, first: Any) -> jaxdp.Exploration:
    """The model of one layout. Only the entities matter, until the time limit resets them."""

    def step(_: None, timestep: Any, action: Any, event: Any) -> tuple[Any, ...]:
        after = env.step(timestep, action)
        return 1.0, after, after.reward, after.is_termination()

    return jaxdp.explore(
        step,
        start=first,
        num_actions=len(env.action_set),
        identify=lambda timestep: timestep.state.entities,
        horizon=env.max_steps,
    )


def explore_minigrid(env: Any) -> jaxdp.GymnasiumExploration:
    """The model of one layout in which the goal pays 1, so that no reward reads the counter."""
    env = gymnasium.wrappers.TransformReward(env, np.sign)  # type: ignore[arg-type]
    return jaxdp.explore_gymnasium(env, lambda env: env.unwrapped.hash())


def measure(name: str) -> str:
    """One row of the table."""
    search: Any
    if name == NAVIX:
        env = navix.make(name)
        search = functools.partial(explore_navix, env, env.reset(jax.random.PRNGKey(0)))
    elif name in MINIGRID:
        search = functools.partial(explore_minigrid, gymnasium.make(f"minigrid:{name}"))
    else:
        samples = SAMPLES if name in SAMPLED else None
        search = functools.partial(jaxdp.explore_gymnax, *gymnax.make(name), samples=samples)
    began = time.process_time()
    try:
        outcome = f"{search().mdp.num_states:,}"
    except ValueError as error:
        outcome = "refused: " + re.split(r", |: | at state", str(error))[0]
    return f"| {name} | {outcome} | {time.process_time() - began:.1f} |"


if __name__ == "__main__":
    names = sys.argv[1:] or [*GYMNAX, *SAMPLED, NAVIX, *MINIGRID, *REFUSED]
    if len(names) == 1:
        print(measure(*names))
    else:
        print("| Environment | States | CPU seconds |\n| --- | --- | --- |", flush=True)
        for name in names:
            subprocess.run([sys.executable, "-m", "experiments.simulators", name], check=True)
