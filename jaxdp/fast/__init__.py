"""Faster ways to the textbook's answer. None of them can make it wrong, as the bound is the same.

`choice` picks the method for a call, and holds every threshold with its reason. `equation` is the
Bellman equation with the models' own kernels and the large linear solvers. `adaptive`, `in_place`
and `extrapolation` hold the algorithms that `solve` uses beyond policy iteration.
"""
