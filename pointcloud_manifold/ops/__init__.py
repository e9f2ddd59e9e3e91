"""Array primitives: the only layer that knows of Numba, Triton or devices. Not public."""
