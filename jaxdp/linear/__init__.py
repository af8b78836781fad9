"""Solving `x = b + gamma P x`, the linear system behind evaluation, occupancies and gradients."""

from jaxdp.linear.solver import solve
from jaxdp.linear.system import System, arriving, transposed

__all__ = ["System", "arriving", "solve", "transposed"]
