"""Shortest paths under a metric that is tabulated on a regular grid."""
