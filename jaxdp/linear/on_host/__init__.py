"""Sparse elimination in NumPy and SciPy, always in float64. `solver` chooses among the ways."""
