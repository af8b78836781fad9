"""Gamma at or very near 1, where the Bellman operator is no longer a usable contraction.

`analysis` finds out which states can end, `operator` is the Bellman operator on what remains,
`cycles` looks for reward that can be gained forever, and `certificate` bounds the error. All rest
on the searches in `graph`.
"""
