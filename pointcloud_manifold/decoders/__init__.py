"""Calling and differentiating users' decoders, for the geometry and the regularizer alike."""
