"""The algorithms, one a file.

A fixed-point solver is a `loop.Method`. `driver` checks its arguments and picks the Bellman
operator, `loop` runs it, `finish` turns its last state into a `Solution`, and `implicit`
differentiates that.
"""
