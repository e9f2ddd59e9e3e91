"""Moved to `pointcloud_manifold.fisher.kernels`."""

from pointcloud_manifold.fisher.kernels import *  # noqa: F403
