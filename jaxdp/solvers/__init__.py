"""The public solvers, and the engine that runs an algorithm for them.

`driver` checks a call and lists its stages. Those of every run are in `running`, those that sharpen
its result in `finishing`, and those of gamma 1 in `undiscounted`. `implicit` differentiates it.
"""
