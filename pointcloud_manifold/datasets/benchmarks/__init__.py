"""Loaders for the layouts of public data sets."""
