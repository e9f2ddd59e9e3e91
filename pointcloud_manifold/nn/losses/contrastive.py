"""Contrastive losses over the distances between codes."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._validation import (
    MAX_AMBIENT_DIM,
    RandomState,
    as_generator,
    as_real,
    check_choice,
    check_count,
    check_positive,
)
from pointcloud_manifold.distances.directions import check_projections, slicing_directions
from pointcloud_manifold.distances.sliced import quantile_features
from pointcloud_manifold.nn.ranks import Ranks
from pointcloud_manifold.ops.runtime import dispatch

#: The metrics, with their default temperatures. SW2 compares sorted projections, which differ
#: less than the codes' entries do, so it takes a lower one.
TEMPERATURES = {"sw2": 0.01, "l2": 0.1, "cosine": 0.1}
#: The loss holds a few matrices over all pairs of codes: 16 GiB each at this limit.
_MAX_CLOUDS = 2**15


class ContrastiveLoss(nn.Module):
    r"""Draw the codes of two views of a cloud together, and push those of other clouds away.

    For the 2B codes of a batch,

    .. math::

        \frac{1}{2B} \sum_i \frac{-1}{|P_i|} \sum_{p \in P_i}
        \log \frac{\exp(-d(z_i, z_p)^2 / \tau)}{\sum_{k \ne i} \exp(-d(z_i, z_k)^2 / \tau)}.

    Without labels, :math:`P_i` is the other view of the same cloud. With labels it holds all other
    codes of the same class.

    Parameters
    ----------
    metric : {"sw2", "l2", "cosine"}, default="sw2"
        The distance d. "sw2" cuts a code into atoms of `ground_dim` consecutive entries, and takes
        :func:`~pointcloud_manifold.distances.sliced_wasserstein`. "l2" is the root mean square
        difference of the entries, which has the same unit. For "cosine", :math:`d^2` is one minus
        the cosine, which gives the losses of the references.
    temperature : float, optional
        By default 0.01 for "sw2" and 0.1 otherwise, which suit codes with entries near one.
    ground_dim : int, default=2
    n_projections : int, default=32
        Directions of "sw2", drawn anew in each call.
    synchronize : bool, default=False
        In training mode, join the batches of all ranks of ``torch.distributed``. All then return
        the same loss, and DDP gives the gradient of one process on the joined batch.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        Draws the directions.

    References
    ----------
    Katageri et al., "Metric Learning for 3D Point Clouds Using Optimal Transport". Chen et al.,
    "A Simple Framework for Contrastive Learning of Visual Representations". Khosla et al.,
    "Supervised Contrastive Learning".

    Examples
    --------
    Where all codes are equal, the partner is one of 2B - 1 candidates:

    >>> import torch
    >>> from pointcloud_manifold.nn import ContrastiveLoss
    >>> round(float(ContrastiveLoss()(torch.ones(4, 8), torch.ones(4, 8)).exp()), 3)
    7.0
    """

    def __init__(
        self,
        metric: str = "sw2",
        temperature: float | None = None,
        *,
        ground_dim: int = 2,
        n_projections: int = 32,
        synchronize: bool = False,
        random_state: RandomState = None,
    ) -> None:
        super().__init__()
        self.metric = check_choice(metric, "metric", TEMPERATURES)
        temperature = TEMPERATURES[metric] if temperature is None else temperature
        self.temperature = check_positive(temperature, "temperature")
        self.ground_dim = check_count(ground_dim, "ground_dim", maximum=MAX_AMBIENT_DIM)
        self.n_projections = check_projections(n_projections)
        self.synchronize = bool(synchronize)
        self._rng = as_generator(random_state)

    def extra_repr(self) -> str:
        """Return the settings."""
        names = ("metric", "temperature", "ground_dim", "n_projections")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def forward(
        self,
        first: Tensor,
        second: Tensor,
        labels: Tensor | None = None,
        random_state: RandomState = None,
    ) -> Tensor:
        """Return the loss, in at least single precision.

        Parameters
        ----------
        first, second : Tensor, shape (B, dim)
            The codes of two views of the same B clouds, up to 32,768 of them.
        labels : Tensor of integers, shape (B,), optional
        random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
            For this call, in place of the module's own stream.

        Returns
        -------
        Tensor, shape ()

        Raises
        ------
        ValueError
            If the loss is not finite. In float16 training it is returned instead, so that a
            ``GradScaler`` can skip a step that overflowed.
        """
        loss = self.unchecked(first, second, labels, random_state)
        # All ranks have the same loss, and so raise together.
        if not _may_be_skipped(loss, first, second) and not loss.isfinite():
            size = as_real(first, "first").abs().maximum(as_real(second, "second").abs()).max()
            raise ValueError(
                "first and second must be finite, as must their squares over the temperature, got "
                f"entries up to {size.item():.3g}"
            )
        return loss

    def unchecked(
        self,
        first: Tensor,
        second: Tensor,
        labels: Tensor | None = None,
        random_state: RandomState = None,
    ) -> Tensor:
        """Return the loss of :meth:`forward` even if it is NaN, without waiting for the device."""
        pairs = self._as_pairs(first, second)
        rng = self._rng if random_state is None else as_generator(random_state)
        ranks = Ranks(pairs, int(rng.integers(2**62)), self.synchronize and self.training)
        check_size(ranks.size, "clouds in a batch, whose pairs are all compared", _MAX_CLOUDS)
        if labels is None:
            groups = torch.arange(ranks.size, device=pairs.device)
        else:
            groups = ranks.join(_as_classes(labels, pairs))
        groups, codes = groups.repeat_interleave(2), ranks.join(pairs).flatten(0, 1)
        directions = None
        if self.metric == "sw2":
            directions = slicing_directions(self.n_projections, self.ground_dim, ranks.seed)
        with dispatch.no_autocast():
            products = _CentredProducts.apply(code_features(codes, self.metric, directions))
        # These are minus the squared distances, up to a constant in each row, which cancels below.
        logits = (2 * products - products.diagonal()) / self.temperature
        itself = torch.eye(len(codes), dtype=torch.bool, device=codes.device)
        losses = logits.masked_fill(itself, -math.inf).logsumexp(1, keepdim=True) - logits
        partners = (groups[:, None] == groups) & ~itself
        return ((losses * partners).sum(1) / partners.sum(1)).mean()

    def check_length(self, length: int, name: str) -> None:
        """Refuse codes that cannot be cut into atoms."""
        if self.metric == "sw2" and length % self.ground_dim:
            raise ValueError(
                f"{name} must be a multiple of ground_dim={self.ground_dim}, got {length}"
            )

    def _as_pairs(self, first: Tensor, second: Tensor) -> Tensor:
        first, second = as_real(first, "first"), as_real(second, "second")
        if first.ndim != 2 or first.shape != second.shape or first.numel() == 0:
            raise ValueError(
                "first and second must be codes of one shape (B, dim) and not be empty, got "
                f"{tuple(first.shape)} and {tuple(second.shape)}"
            )
        if first.device != second.device:
            raise ValueError(
                f"expected one device, got first on {first.device}, second on {second.device}"
            )
        self.check_length(first.shape[1], "the codes' length")
        return torch.stack([first, second], dim=1)


def code_features(codes: Tensor, metric: str, directions: Tensor | None) -> Tensor:
    """Return rows whose Euclidean distance is that of `metric` between the `codes` ``(B, dim)``."""
    if metric == "l2":
        return codes / math.sqrt(codes.shape[1])
    if metric == "cosine":
        return nn.functional.normalize(codes, dim=1) / math.sqrt(2)
    assert directions is not None
    return quantile_features(codes.unflatten(1, (-1, directions.shape[1])), directions.to(codes))


def _may_be_skipped(loss: Tensor, *codes: Tensor) -> bool:
    """Whether this is training in float16, where a ``GradScaler`` skips steps that overflow."""
    kind = loss.device.type
    return loss.requires_grad and (
        any(isinstance(x, Tensor) and x.dtype == torch.half for x in codes)
        or (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.half)
    )


def _as_classes(labels: Tensor, like: Tensor) -> Tensor:
    if not isinstance(labels, Tensor):
        raise ValueError(f"labels must be a tensor of integers, got a {type(labels).__name__}")
    if labels.shape != like.shape[:1] or labels.is_floating_point():
        raise ValueError(
            f"labels must be integers of shape ({len(like)},), got {labels.dtype} of shape "
            f"{tuple(labels.shape)}"
        )
    return labels.to(like.device, torch.int64)


class _CentredProducts(torch.autograd.Function):
    """The Gram matrix of rows about their mean, whose backward pass is one product and not two.

    Distances do not depend on that mean, so it counts as a constant.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        centred = rows - rows.mean(0)
        ctx.save_for_backward(centred)
        return centred @ centred.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        with dispatch.no_autocast():
            return (gradient + gradient.T) @ ctx.saved_tensors[0]
