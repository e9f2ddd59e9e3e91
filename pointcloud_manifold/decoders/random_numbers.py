"""Random numbers that are computed on the device from a key.

They are a pure function of the key, so ``torch.compile`` can trace them, a CUDA graph can replay
them with a key that it advances, and all ranks and devices draw the same ones. A
``torch.Generator`` offers none of that. The hash is the output function of SplitMix64, from Steele,
Lea and Flood, "Fast Splittable Pseudorandom Number Generators", with torch's signed shifts.
"""

import torch
from torch import Tensor

from pointcloud_manifold._validation import RandomState, as_generator

#: An odd number near 2^63 over the golden ratio. Adding it to a key gives an unrelated key.
KEY_STEP = 0x4F1BBCDCBFA53E0B
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


def make_key(random_state: RandomState) -> int:
    """Return a key below 2^63. The compiler can trace this for an integer `random_state`."""
    if type(random_state) is not int or random_state < 0:
        random_state = int(as_generator(random_state).integers(2**62))
    return (random_state + 1) * KEY_STEP % 2**63


def random_integers(key: Tensor | int, count: int, device: torch.device) -> Tensor:
    """Return `count` integers that are spread evenly over the range of int64."""
    bits = (torch.arange(count, device=device) ^ key) * KEY_STEP
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        bits = (bits ^ (bits >> shift)) * multiplier
    return bits


def centred_uniform(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn `random_integers` into numbers strictly between -1 and 1, the same in any dtype."""
    return ((bits >> 39) | 1).to(dtype) * 2.0**-24
