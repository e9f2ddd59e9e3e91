"""What every reader checks, and how errors come to name the file."""

import contextlib
from collections.abc import Iterator

from pointcloud_manifold._validation import PathLike

DAMAGED = "it is cut short or damaged"


class FileError(ValueError):
    """A file cannot be read or written, and the message starts with its path."""


class CountError(ValueError):
    """A file holds more or less than its header says."""


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put `path` in front of whatever is found wrong with the file."""
    try:
        yield
    except FileError:
        raise
    except ValueError as error:
        raise FileError(f"{path}: {error}") from error


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Turn whatever a library raises on a bad file of this `kind` into a ValueError."""
    try:
        yield
    except CountError:
        raise
    except Exception as error:
        raise ValueError(f"{DAMAGED}, or is no {kind} file ({error!r})") from error


def check_promise(promised: int, held: int, what: str) -> None:
    """Refuse a file that holds more or fewer of `what` than its header says."""
    if promised != held:
        raise CountError(
            f"the header promises {promised:,} {what} but the file holds {held:,}: "
            "it is cut short, or the header is wrong"
        )
