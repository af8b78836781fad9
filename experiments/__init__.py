"""Benchmarks, examples and classic experiments. Run each as `python -m experiments.NAME`."""
