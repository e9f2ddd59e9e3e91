"""Check the clouds that an estimator is given."""

from typing import Any

from torch import Tensor

from pointcloud_manifold._validation import as_cloud


def as_data_set(value: Any, name: str) -> Tensor:
    """Return `value` as one or more clouds ``(N, n, D)`` on the CPU."""
    clouds = as_cloud(value, name).detach().cpu()
    if clouds.ndim != 3 or len(clouds) == 0:
        raise ValueError(
            f"{name} must have shape (n_clouds, n_points, D) with at least one cloud, "
            f"got {tuple(clouds.shape)}"
        )
    return clouds


def check_up_axis(clouds: Any, augmentation: Any) -> None:
    """Refuse to turn a set about another axis than the one that it knows to point up."""
    known = getattr(clouds, "up_axis", None)
    if (
        augmentation is not None
        and augmentation.rotate
        and known not in (None, augmentation.up_axis)
    ):
        raise ValueError(
            f"augmentation turns about axis {augmentation.up_axis}, but the clouds' up_axis is "
            f"{known}: pass augmentation=pcm.nn.Augmentation(up_axis={known})"
        )
