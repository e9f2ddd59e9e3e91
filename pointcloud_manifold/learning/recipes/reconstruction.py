"""The autoencoder's objective: a weighted Chamfer distance, and the isometric regularizer."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import check_choice, check_not_negative
from pointcloud_manifold.learning.training.objective import Objective, Step
from pointcloud_manifold.nn import IsometricRegularizer
from pointcloud_manifold.ops.neighbors.gaps import matched_gaps
from pointcloud_manifold.ops.neighbors.nearest import nearest_both_ways
from pointcloud_manifold.ops.runtime import dispatch

#: The evenness weights fade out over this share of the steps. Kept on, they blur varied shapes.
_EVENNESS_SHARE = 0.6
_REGULARIZERS: dict[str, dict[str, Any]] = {
    "fisher": {"metric": "fisher", "quadrature": "integral"},
    "points": {"metric": "fisher", "quadrature": "points"},
    "euclidean": {"metric": "euclidean"},
}
_SET_BY_THE_RUN = {"bandwidth", "metric", "quadrature", "synchronize", "random_state"}


class Reconstruction(Objective):
    """Reproduce standardized clouds, as the autoencoder's `parameters` say.

    `scale` is the unit of those clouds. It and `bandwidth` are in the data's own units.
    """

    def __init__(
        self,
        networks: tuple[nn.Module, nn.Module],
        parameters: Mapping[str, Any],
        scale: float,
        bandwidth: float,
        n_ranks: int,
    ) -> None:
        regularizer, weight = _make_regularizer(parameters, bandwidth / scale, n_ranks > 1)
        super().__init__(regularizer_weight=weight)
        self.encoder, self.decoder = networks
        self.regularizer, self.scale = regularizer, scale
        self.evenness = check_not_negative(parameters["evenness"], "evenness")
        self.augmentation = copy.deepcopy(parameters["augmentation"])

    def forward(self, clouds: Tensor, step: Step) -> Tensor:
        """Return the loss of one batch."""
        inputs = targets = clouds
        if self.augmentation is not None:
            # Each rank augments the whole batch, so that the draws are those of one process.
            moved = self.augmentation.move(clouds * self.scale, step.generator)
            inputs = self.augmentation.degrade(moved, step.generator) / self.scale
            targets = moved / self.scale
        evenness = self.evenness * max(0, 1 - step.index / (_EVENNESS_SHARE * step.n_steps))
        # The networks get copies, since a user's may work in place.
        codes = self.encoder(step.shard(inputs).clone())
        decoded = self.decoder(codes.clone())
        loss = step.record("loss", reconstruction_loss(decoded, step.shard(targets), evenness))
        if self.regularizer is None or not self.training:
            return loss
        try:
            penalty = self.regularizer(self.decoder, codes, random_state=step.rng)
        except ValueError as error:
            if step.index == 0:
                raise
            # It accepted these networks at the first step, so their weights must have diverged.
            raise FloatingPointError(f"the regularizer failed ({error})") from error
        step.finite_sum("regularizer", penalty)
        step.record("distortion", self.regularizer.distortion)
        return loss + self.hyperparameters["regularizer_weight"] * penalty

    def validate(self, clouds: Tensor, rows: Tensor) -> Tensor:
        """Return the mean Chamfer distance."""
        return reconstruction_loss(self.decoder(self.encoder(clouds.clone())), clouds, 0)


def _make_regularizer(
    parameters: Mapping[str, Any], bandwidth: float, synchronize: bool
) -> tuple[Any, float]:
    """Return the regularizer, or None, and its weight. `bandwidth` is in standardized units."""
    options = {} if parameters["regularizer_options"] is None else parameters["regularizer_options"]
    known = inspect.signature(IsometricRegularizer).parameters.keys() - _SET_BY_THE_RUN
    if not isinstance(options, Mapping) or options.keys() - known:
        raise ValueError(
            f"regularizer_options must be a dict with keys among {sorted(known)}, got {options!r}"
        )
    weight = parameters["regularizer_weight"]
    weight = None if weight is None else check_not_negative(weight, "regularizer_weight")
    unit = check_choice(parameters["weight_unit"], "weight_unit", ("spread", "bandwidth"))
    if parameters["regularizer"] is None:
        return None, 0.0
    name = check_choice(parameters["regularizer"], "regularizer, unless None,", _REGULARIZERS)
    regularizer = IsometricRegularizer(
        bandwidth, **_REGULARIZERS[name], **options, synchronize=synchronize
    )
    if weight is None:
        if not regularizer.scale_free:
            raise ValueError("regularizer_weight must be a number if not scale_free, got None")
        return regularizer, regularizer.default_weight(parameters["latent_dim"])
    # The Chamfer distance is a length squared. The Euclidean penalty, unless scale-free, is a
    # length to the fourth power, and the other penalties have no unit.
    power = 4 if name == "euclidean" and not regularizer.scale_free else 0
    return regularizer, weight * (bandwidth if unit == "bandwidth" else 1) ** (2 - power)


def reconstruction_loss(decoded: Tensor, clouds: Tensor, evenness: float) -> Tensor:
    r"""Return the batch's mean Chamfer distance, with extra weight where points are lacking.

    .. math::

        \frac{1}{m} \sum_j \min_i |y_j - x_i|^2
        + \frac{1}{n} \sum_i (1 + e\, c_i) \min_j |y_j - x_i|^2

    Here y is `decoded`, ``(B, m, D)``; x is `clouds`, ``(B, n, D)``; e is `evenness`; and c_i
    counts the other points of x that have the same nearest y as x_i. The Chamfer distance (e = 0)
    hardly penalizes clumps of decoded points. The weights pull such points to regions where one
    decoded point is the nearest of many. It is computed in the precision of `clouds`.
    """
    decoded = decoded.to(clouds.dtype)
    with dispatch.no_autocast():
        to_clouds, to_decoded = nearest_both_ways(decoded, clouds)
        counts = clouds.new_zeros(decoded.shape[:2])
        counts.scatter_add_(1, to_decoded, torch.ones_like(clouds[..., 0]))
        weights = 1 + evenness * (counts.gather(1, to_decoded) - 1)
        gaps = matched_gaps(decoded, clouds, to_clouds, to_decoded)
        from_decoded, from_clouds = ((gap * gap).sum(2) for gap in gaps)
        return from_decoded.mean() + (weights * from_clouds).mean()
