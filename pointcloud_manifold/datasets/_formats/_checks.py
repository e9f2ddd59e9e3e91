"""What every reader checks, and how its errors come to name the file."""

import contextlib
import csv
import zipfile
import zlib
from collections.abc import Iterator

from pointcloud_manifold._validation import PathLike


class FileError(ValueError):
    """A file cannot be read or written, and the message starts with its path."""


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put `path` in front of whatever is found wrong with the file."""
    try:
        yield
    except FileError:
        raise
    except (ValueError, OverflowError, csv.Error) as error:
        raise FileError(f"{path}: {error}") from error
    except (EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"{path}: it is cut short or damaged ({error})") from error


def check_promise(promised: int, held: int, what: str) -> None:
    """Refuse a header that promises more of `what` than the file holds."""
    if promised > held:
        raise ValueError(
            f"the header promises {promised:,} {what} but the file holds {max(held, 0):,}: "
            "it is cut short, or the header is wrong"
        )
