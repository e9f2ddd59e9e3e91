"""Neighbour searches, and the sums and samplers that are built on them."""
