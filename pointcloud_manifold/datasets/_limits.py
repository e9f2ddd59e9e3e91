"""How large a cloud, a set or a file may be."""

import math

from pointcloud_manifold._validation import check_count

#: The most points that one cloud is made with.
MAX_POINTS = 10**7
#: No file, no array unpacked from one, and no result may be larger.
MAX_BYTES = 2**34


def check_n_points(n_points: int, minimum: int = 1) -> int:
    """Return `n_points` as an int from `minimum` to :data:`MAX_POINTS`."""
    return check_count(n_points, "n_points", minimum, MAX_POINTS)


def check_size(n_bytes: int, what: str) -> None:
    """Refuse more than :data:`MAX_BYTES`."""
    if n_bytes > MAX_BYTES:
        raise ValueError(f"{what} takes {n_bytes:,} bytes, more than the limit of {MAX_BYTES:,}")


def check_result(shape: tuple[int, ...], itemsize: int = 8) -> tuple[int, ...]:
    """Return `shape`, if an array of it is within the limit."""
    check_size(math.prod(shape) * itemsize, f"an array {shape}")
    return shape
