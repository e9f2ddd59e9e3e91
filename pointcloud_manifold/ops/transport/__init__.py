"""Optimal transport between clouds: exact, and along slices."""
