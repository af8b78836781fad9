"""Which algorithm: each is a start and a step, in a file of its own. `loop` runs them all."""
