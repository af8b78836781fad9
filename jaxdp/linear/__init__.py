"""The solvers of `x = b + gamma P x`, behind evaluation, occupancies and gradients.

`fast.choice` picks among them, and `fast.equation.solve_system` calls the one that it picks.
"""
