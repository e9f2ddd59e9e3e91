"""The limits on sizes and units that the whole package shares. The manual lists them."""

#: Points in one cloud that is read, resampled or generated.
MAX_POINTS = 10**7
#: Points in each of two clouds that are matched exactly, which takes quadratic memory.
MAX_MATCHED_POINTS = 10**4
#: Numbers in one array that the package allocates: 16 GiB in double precision.
MAX_ENTRIES = 2**31
#: Numbers in a batch of dense metric matrices, whose factorization needs several copies.
MAX_MATRIX_ENTRIES = 2**29
#: Bandwidths and the sizes of clouds, in the data's own units: from atoms to planets in metres.
MIN_LENGTH, MAX_LENGTH = 1e-12, 1e12
#: How many bandwidths one cloud may span. Double precision resolves 1e-4 of a bandwidth there.
MAX_EXTENT = 1e12


def check_size(count: float, what: str, limit: float = MAX_ENTRIES, advice: str = "") -> None:
    """Refuse work past a limit. Call it before allocating.

    `what` names the things that are counted, as in "entries in the distance matrix".
    """
    if count > limit:
        message = f"got {count:,.0f} {what}, but the limit is {limit:,.0f}"
        raise ValueError(f"{message}: {advice}" if advice else message)


def check_length(length: float, what: str) -> None:
    """Refuse a bandwidth or a size of clouds whose units are outside the supported range."""
    if not MIN_LENGTH <= length <= MAX_LENGTH:
        raise ValueError(
            f"{what} must be between {MIN_LENGTH:g} and {MAX_LENGTH:g}, got {length:g}: "
            "express the coordinates in other units"
        )
