"""All that rests on interfaces which JAX may change: primitives, jaxprs and calls to the host.

Each file has tests in `tests/unstable` that fail if JAX changes under it. None guesses when
something that it expects of JAX is missing: it raises.
"""
