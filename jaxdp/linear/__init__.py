"""Solving `x = b + gamma P x`, the linear system behind evaluation, occupancies and gradients."""

from jaxdp.linear.solver import longest_episode, solve
from jaxdp.linear.system import System, arriving, transposed
from jaxdp.textbook.chain import Solved

__all__ = ["Solved", "System", "arriving", "longest_episode", "solve", "transposed"]
