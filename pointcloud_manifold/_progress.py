"""The progress bar of calls that may run for long."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any

import torch
from tqdm import tqdm  # type: ignore[import-untyped]

#: A bar appears after the first of these times, and is drawn again at intervals of the second.
_DELAY_SECONDS, _REDRAW_SECONDS = 3.0, 0.5

_is_shown = contextvars.ContextVar("progress_bars_are_shown", default=True)
_innermost = contextvars.ContextVar["Bar | None"]("innermost_progress_bar", default=None)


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
    torch.Size([4, 4])
    """
    token = _is_shown.set(enabled)
    try:
        yield
    finally:
        _is_shown.reset(token)


def bars_are_shown() -> bool:
    """Tell whether `progress_bars` allows bars here, for a call that draws its own."""
    return _is_shown.get()


@contextlib.contextmanager
def progress(description: str, total: float) -> Iterator["Bar"]:
    """Yield a bar for `total` units of work.

    Only the outermost of nested bars is drawn. The inner ones keep its clock running, and within
    `Bar.each` they also move it. No generator may yield from inside this block.
    """
    if torch.compiler.is_compiling() or not bars_are_shown():
        yield Bar(description, total, None, None)
        return
    bar = Bar(description, total, _innermost.get(), monotonic())
    token = _innermost.set(bar)
    try:
        yield bar
    finally:
        _innermost.reset(token)
        bar.close()


class Bar:
    """Counts the work that is `done`, out of a `total` that may be revised.

    A bar without a `start` time is hidden. Any other only reads the clock until it is due.
    """

    def __init__(
        self, description: str, total: float, outer: "Bar | None", start: float | None
    ) -> None:
        self.total, self.done = total, 0.0
        self._description, self._outer, self._start = description, outer, start
        self._due = (start or 0.0) + _DELAY_SECONDS
        #: The units of the item that `each` has handed out.
        self._pending = 0.0
        self._line: _Line | None = None

    def update(self, n: float = 1) -> None:
        """Count `n` more units as done."""
        self.reach(self.done + n)

    def reach(self, done: float) -> None:
        """Set the units that are done, such as to an estimate."""
        self.done = done
        self._report(0.0)

    def each[T](self, items: Iterable[T], units: Callable[[T], float] | None = None) -> Iterator[T]:
        """Yield `items`, and count each as one unit, or as its `units`, when its turn is over.

        A bar that is opened during a turn says how much of that item is done.
        """
        for item in items:
            self._pending = size = 1 if units is None else units(item)
            yield item
            self._pending = 0.0
            self.update(size)

    def close(self) -> None:
        """Clear the bar from the screen, if it was drawn."""
        if self._line is not None:
            self._line.close()

    def _report(self, share_of_item: float) -> None:
        if self._start is None:
            return
        done = self.done + share_of_item * self._pending
        share = min(1.0, max(0.0, done / self.total)) if self.total > 0 else 0.0
        if self._outer is not None:
            self._outer._report(share)
        elif (now := monotonic()) >= self._due:
            self._due = now + _REDRAW_SECONDS
            if self._line is None:
                self._line = _Line(self._description, share, now - self._start)
            else:
                self._line.draw(share, now - self._start)


class TextBar(tqdm):
    """A bar as text, which notebooks show too. It makes room for the user's own tqdm bars."""

    monitor_interval = 0  # tqdm would start a thread that outlives the bar.


# tqdm's own lock comes from multiprocessing, whose start method could then no longer be chosen.
TextBar.set_lock(threading.RLock())


class _Line(TextBar):
    """The line that a `Bar` draws."""

    def __init__(self, description: str, share: float, seconds: float) -> None:
        self._seconds = seconds
        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
        super().__init__(desc=description, total=1, initial=share, leave=False, bar_format=layout)

    def draw(self, share: float, seconds: float) -> None:
        """Show that this `share` of the work took these `seconds`."""
        self.n, self._seconds = share, seconds
        self.refresh()

    @property
    def format_dict(self) -> dict[str, Any]:
        """Count the time from the start of the call, and not from the first drawing."""
        return super().format_dict | {"elapsed": self._seconds, "initial": 0, "rate": None}
