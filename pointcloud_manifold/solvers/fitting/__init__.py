"""Fit poses, warps and codes to clouds of any size."""
