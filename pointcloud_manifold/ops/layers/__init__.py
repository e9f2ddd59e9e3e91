"""Fused layers of the encoders and decoders."""
