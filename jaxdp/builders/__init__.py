"""Ways of building a model: each checks its input, and hands it to a kind in `jaxdp.models`."""
