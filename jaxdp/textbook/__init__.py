"""Discounted dynamic programming, as a textbook has it. Read the files in this order.

1. `model`: what a Markov decision process is.
2. `chain`: the Markov chain that a policy makes of it, and the linear equation of its value.
3. `rules`: how action values become a value, and how next states become an action value.
4. `bellman`: the Bellman equation, policy evaluation and policy improvement.
5. `algorithms`: value iteration, policy iteration and modified policy iteration.
6. `loop`: the one loop that runs them.
7. `bounds`: how far a value can be from the truth, given how much a backup changes it.
8. `stop`: when that bound ends the loop.
9. `gradient`: how the answer moves with the model.

Everything else in the package makes these faster, surer or wider, and none of it is imported here.

S is the number of states and A the number of actions. A table over both is `[A, S]`. V* is the
optimal value, and `T v` is one backup of the value v.

A few helpers come from `jaxdp.core`:

- `top` and `total` are the maximum and the sum over actions. `pick` takes one action in each state.
- `peak` is the maximum over all entries, `peaks` that of several arrays, and `norm` is `max|x|`.
- `roundoff` is the largest relative error of one float operation, half the machine epsilon.
- A `Discount` holds `gamma` and its `complement`, `1 - gamma`. Its `leak` is the share of a value
  that a step loses, `1 - gamma (1 - ending)`.
- `@model` makes a class an immutable dataclass that JAX can pass through its transformations.
"""
