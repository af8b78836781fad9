"""Bellman operators, greedy choice and error bounds."""
