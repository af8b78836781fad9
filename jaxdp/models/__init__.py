"""How a model is stored, one kind a file, behind the interface in `base`."""
