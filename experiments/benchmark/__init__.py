"""jaxdp against its peers: `python -m experiments.benchmark`."""
