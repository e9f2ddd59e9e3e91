"""How kernels are compiled, vectorized, threaded, cut into chunks and exposed to torch."""
