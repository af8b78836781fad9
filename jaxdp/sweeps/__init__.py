"""Running one function over many settings: in chunks, on all cores, devices and processes."""
