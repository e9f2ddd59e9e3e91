"""Let a decoder's batch normalization follow the batch while the regularizer measures it.

With running statistics held constant, the gradient asks for changes of the weights and codes that
the next batch's statistics undo. Training then drifts without end, and the distortion grows.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from pointcloud_manifold.decoders.freezing import frozen
from pointcloud_manifold.decoders.jacobian import Function
from pointcloud_manifold.decoders.training_decoder import decode_once
from pointcloud_manifold.nn.networks.batch_norm import joined_moments, row_moments


@contextlib.contextmanager
def batch_statistics(decoder: Function, codes: Tensor, synchronize: bool) -> Iterator[None]:
    """Stand the statistics of `codes`, with their graph, in for the running ones.

    Layers in evaluation mode keep theirs, and so do all layers if there are no gradients.
    """
    with frozen(decoder, gradients=True) as modes:
        norms = [x for x, training in modes.items() if training and isinstance(x, _BatchNorm)]
    kept = {x: (x.running_mean, x.running_var) for x in norms if x.running_mean is not None}
    try:
        if kept and torch.is_grad_enabled():
            with contextlib.ExitStack() as hooks:
                measure = functools.partial(_measure, synchronize=synchronize)
                for norm in kept:
                    hooks.enter_context(norm.register_forward_pre_hook(measure))
                decode_once(decoder, codes)
        yield
    finally:
        for norm, statistics in kept.items():
            norm.running_mean, norm.running_var = statistics


def _measure(norm: Any, inputs: tuple[Tensor, ...], synchronize: bool) -> None:
    rows = inputs[0].transpose(0, 1).flatten(1)
    mean, variance, count = joined_moments(*row_moments(rows), synchronize)
    if count > 1:
        norm.running_mean, norm.running_var = mean, variance
