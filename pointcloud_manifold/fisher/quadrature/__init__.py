"""The rules that integrate the Fisher metric: on a lattice, or at nodes around the points."""
