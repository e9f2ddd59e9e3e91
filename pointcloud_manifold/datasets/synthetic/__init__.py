"""Generated shapes and data sets."""
