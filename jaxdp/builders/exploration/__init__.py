"""Models from simulators, by finding every state that a simulator can reach.

`search` is the breadth-first search, and `identity` checks that states which count as one really
behave alike. Both work on the host, with any `Simulator`. `explore` and `gymnax` run them on JAX
functions, and `gymnasium` on an environment that can be copied.
"""
