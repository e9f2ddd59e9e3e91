"""Replace a file in one step, so that a failure leaves what was there before.

The new content goes to a hidden draft beside the target, which is then renamed. A process that is
killed leaves its draft behind. Each draft therefore has a lock, which the system frees when the
writer dies, and the next writer of that target removes the drafts whose locks are free.
"""

import contextlib
import errno
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import filelock

#: A draft's name holds this much of the target's, to stay within what file systems allow.
_NAME_LENGTH = 50


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a draft that becomes `path`, or what that links to, if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(target.parent))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    prefix = f".{target.name[:_NAME_LENGTH]}"
    for earlier in target.parent.glob(f"{glob.escape(prefix)}.*.partial"):
        with contextlib.suppress(OSError), _locked(earlier):  # This fails while its writer lives.
            earlier.unlink()
    draft = target.with_name(f"{prefix}.{uuid.uuid4().hex}.partial")
    with _locked(draft):
        try:
            with open(draft, "xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(draft: Path) -> Iterator[None]:
    """Hold the lock of `draft`, or raise ``TimeoutError`` if another writer does."""
    path = draft.with_suffix(".lock")
    lock = filelock.FileLock(path).acquire(blocking=False)
    try:
        with lock:
            yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
