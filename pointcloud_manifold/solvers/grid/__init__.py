"""Geodesics from a table of the metric, in two and three latent dimensions."""
