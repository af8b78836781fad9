"""The slippery walk."""

import numpy as np

from jaxdp.builders.sparse import check_lists_size, sparse_mdp
from jaxdp.core.checks import Input, as_array, check_count, check_size, namespace, precision
from jaxdp.envs._parameters import check_fractions, concrete
from jaxdp.models.base import MDP


def slippery_walk(length: int = 7, *, stay: Input = 1 / 3, backwards: Input = 1 / 6) -> MDP:
    """A corridor with two terminal ends, of which the right one pays 1. Actions: 0 left, 1 right.

    Args:
        length: the number of states, both ends included. The walk starts in the middle.
        stay: the chance that a move goes nowhere.
        backwards: the chance that it goes the other way.
    """
    check_size(length := check_count("length", length, least=3))
    dtype = precision(stay, backwards)
    check_lists_size((length, 2, 3), dtype)
    stay, backwards = concrete(stay, backwards)
    check_fractions(stay=stay, backwards=backwards, **{"stay + backwards": stay + backwards})
    state = np.arange(length)
    steps = np.array([[-1, 0, 1], [1, 0, -1]])
    next_states = np.clip(state[:, None, None] + steps, 0, length - 1)
    chances = as_array("stay", [1 - (stay + backwards), stay, backwards], dtype)
    return sparse_mdp(
        next_states,
        namespace(chances).broadcast_to(chances, next_states.shape),
        next_states == length - 1,
        terminal=(state == 0) | (state == length - 1),
        start=length // 2,
    )
