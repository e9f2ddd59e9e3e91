"""Timing, and the baselines that more than one benchmark uses."""

import ctypes
import math
import pathlib
import platform
import statistics
import sys
import time

import torch


def warm_allocator():
    """Keep freed memory in the process: page faults alone slow the dense baselines severalfold."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def median_seconds(function, budget=2.0):
    """The median of at least three calls, after two that warm caches and the allocator."""
    function(), function()
    times = []
    while len(times) < 3 or sum(times) < budget:
        times.append(timed(function)[0])
    return statistics.median(times)


def least_seconds(*functions, budget=0.15):
    """The least time of each function. They take turns, so that all meet the same machine."""
    rounds = []
    while sum(map(sum, rounds)) < budget * len(functions) and len(rounds) < 40:
        rounds.append([timed(function)[0] for function in functions])
    return [min(times) for times in zip(*rounds, strict=True)]


def seconds_and_mib(function):
    """The least time of a call, and the memory that it adds at its peak (Linux only, from 1 up)."""
    own = pathlib.Path("/proc/self")

    def status(key):
        return int((own / "status").read_text().split(f"{key}:")[1].split()[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    (own / "clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    (seconds,) = least_seconds(function)
    return seconds, max(1, status("VmHWM") - before)


def run_sections(*sections):
    """Call the functions that the command line names, or all."""
    by_name = {section.__name__: section for section in sections}
    if set(sys.argv[1:]) - set(by_name):
        sys.exit(f"the sections are {', '.join(by_name)}")
    for name in sys.argv[1:] or by_name:
        by_name[name]()


def listing_1(v, cloud, sigma):
    """The operations of the paper's Listing 1, after its Jacobian-vector product."""
    dim = cloud.shape[-1]
    steps = (cloud[:, :, None] - cloud[:, None]) / sigma
    kernel = torch.exp(-(steps.view(-1, dim).norm(dim=1) ** 2) / 2) / (2 * math.pi) ** (dim / 2)
    kernel = kernel.view(steps.shape[:3])
    scores = torch.einsum("bxi,bxid,bid->bx", kernel / kernel.sum(2, keepdim=True), steps, v)
    return torch.einsum("bx,bx->b", scores, scores) / sigma**2
