"""The frozen lake."""

from collections.abc import Sequence

from jaxdp.core.checks import Input
from jaxdp.envs.text_map import text_map
from jaxdp.models.grid import GridMDP

_LAKES = {
    "4x4": "SFFF FHFH FFFH HFFG",
    "8x8": "SFFFFFFF FFFFFFFF FFFHFFFF FFFFFHFF FFFHFFFF FHHFFFHF FHFFHFHF FFFHFFFG",
}


def frozen_lake(layout: str | Sequence[str] = "4x4", *, slip: Input = 2 / 3) -> GridMDP:
    """Gymnasium's FrozenLake: cross the ice to a goal that pays 1, without falling into a hole.

    Actions are numbered as in `gridworld`, not as in Gymnasium.

    Args:
        layout: "4x4", "8x8" or a map as in `text_map`.
        slip: as in `gridworld`.
    """
    if isinstance(layout, str) and layout in _LAKES:
        layout = _LAKES[layout].split()
    return text_map(layout, slip=slip, step_reward=0, goal_reward=1, hazard_reward=0)
