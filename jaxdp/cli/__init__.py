"""The `jaxdp` command."""
