"""Calling and differentiating users' decoders, for the geometry and the regularizer alike.

A metric needs a decoder to be a deterministic function of each code alone, with correct derivatives
up to the third. A network in the middle of its training is not: it has dropout, batch statistics,
random draws, reduced precision and fused kernels. `decoder.Decoder` removes those for the length of
one call, without changing the user's modules. The regularizer makes one for each step. A latent
space keeps one, and gets it from `probing.probed_decoder`, which first finds out what it needs.
"""
