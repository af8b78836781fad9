"""Gamma at or very near 1, where the Bellman operator is no longer a usable contraction.

The model is transformed before the run, and the algorithms know nothing of it. `cycles` finds what
can go on forever, `analysis` which states can end, and `equation` is the Bellman equation on what
remains. `policies` finds policies that end. All rest on the searches in `graph`.
"""
