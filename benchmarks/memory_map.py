"""Memory and speed of a fit on a 4 GiB memory map, against one on a small array. Linux only.

The map is written to a temporary folder, which TMPDIR chooses. It should be on a disk.
"""

import os
import pathlib
import tempfile
import threading
import time

import numpy as np
from lightning.pytorch.callbacks import LambdaCallback

import pointcloud_manifold as pcm

N_BYTES, N_POINTS, N_STEPS = 4 * 2**30, 512, 200


def private_mib():
    """The process's own memory. Pages of a mapped file are not in it: the system may drop them."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1024


def write_map(path, clouds):
    """Write `clouds` over and over, and drop the file from the system's cache."""
    repeats = -(-N_BYTES // clouds.nbytes)
    with open(path, "wb") as file:
        for _ in range(repeats):
            clouds.tofile(file)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return np.memmap(path, clouds.dtype, "r", shape=(repeats * len(clouds), *clouds.shape[1:]))


def measure(clouds, n_steps=N_STEPS):
    """Return the seconds before a fit's first step, its mean step, and its peak private memory.

    Each time is a pair: by the wall clock, which includes waiting for the disk, and of processors.
    """
    times, memory, is_over = [], [], threading.Event()

    def note_time(*_):
        times.append(np.array([time.perf_counter(), time.process_time()]))

    def watch():
        while not is_over.wait(0.01):
            memory.append(private_mib())

    clock = LambdaCallback(on_train_batch_start=note_time)
    model = pcm.learning.PointCloudAutoencoder(
        n_steps=n_steps, callbacks=clock, progress_bar=False, random_state=0
    )
    threading.Thread(target=watch, daemon=True).start()
    note_time()
    model.fit(clouds)
    is_over.set()
    return times[1] - times[0], np.diff(times[2:], axis=0).mean(0), max(memory)


array = pcm.datasets.make_shapes(256, N_POINTS, random_state=0)[0].astype(np.float32)
before = private_mib()
measure(array, n_steps=10)  # Loads the kernels, whose memory counts as added.
with tempfile.TemporaryDirectory() as folder:
    mapped = write_map(pathlib.Path(folder, "clouds"), array)
    print(f"{len(mapped):,} clouds of {N_POINTS} points, {mapped.nbytes / 2**30:.2f} GiB")
    # The second fit on the map draws the same clouds, which the system has then cached.
    cases = {"array": array, "map, from disk": mapped, "map, cached": mapped, "array again": array}
    for name, clouds in cases.items():
        start, step, peak = measure(clouds)
        print(
            f"{name:15}{start[0]:5.1f} s to start{1e3 * step[0]:7.1f} ms a step "
            f"({1e3 * step[1]:.1f} of processor time){peak - before:6.0f} MiB added"
        )
print("target: under 500 MiB added, and steps within 20% of the array's")
