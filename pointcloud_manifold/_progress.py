"""The progress bar of calls that may run for long."""

import contextlib
import contextvars
from collections.abc import Iterator

from tqdm.auto import tqdm  # type: ignore[import-untyped]

_DELAY_SECONDS = 3.0

_is_shown = contextvars.ContextVar("progress_bars_are_shown", default=True)


@contextlib.contextmanager
def progress_bars(enabled: bool) -> Iterator[None]:
    """Turn the library's progress bars off, or on again, inside a ``with`` block.

    A call shows a bar with its time left on standard error once it has run for three seconds, and
    clears it when it ends. The setting holds for the thread that enters the block.

    Parameters
    ----------
    enabled : bool

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> clouds, _ = pcm.datasets.make_shapes(4, 32, random_state=0)
    >>> with pcm.progress_bars(False):
    ...     pcm.distances.pairwise(clouds, metric="chamfer").shape
    (4, 4)
    """
    token = _is_shown.set(enabled)
    try:
        yield
    finally:
        _is_shown.reset(token)


@contextlib.contextmanager
def progress(description: str, total: float) -> Iterator[tqdm]:
    """Yield a bar for `total` units of work. Only the outermost of nested bars is shown."""
    with (
        tqdm(
            desc=description,
            total=total,
            delay=_DELAY_SECONDS,
            leave=False,
            disable=not _is_shown.get(),
            bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left",
        ) as bar,
        progress_bars(False),
    ):
        yield bar
