"""Geodesics from a point and a velocity, and parallel transport."""
