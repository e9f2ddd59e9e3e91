"""What an autoencoder is trained for."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pointcloud_manifold._validation import check_choice, check_not_negative, check_positive
from pointcloud_manifold.learning._loss import reconstruction_loss
from pointcloud_manifold.learning.training.config import check_augmentation
from pointcloud_manifold.learning.training.objective import Objective, Step
from pointcloud_manifold.nn import IsometricRegularizer
from pointcloud_manifold.ops.runtime import dispatch

#: The evenness weights are gone after this share of the steps; kept on, they blur varied shapes.
_EVENING_SHARE = 0.6
_REGULARIZERS: dict[str, dict[str, Any]] = {
    "fisher": {"metric": "fisher", "quadrature": "integral"},
    "points": {"metric": "fisher", "quadrature": "points"},
    "euclidean": {"metric": "euclidean"},
}
_SET_BY_THE_RUN = {"bandwidth", "metric", "quadrature", "synchronize", "random_state"}


class LossSettings:
    """The autoencoder's `parameters` that shape its loss, checked."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.evenness = check_not_negative(parameters["evenness"], "evenness")
        self.k = check_positive(parameters["k"], "k")
        self.augmentation = check_augmentation(parameters["augmentation"])
        options, weight = parameters["regularizer_options"], parameters["regularizer_weight"]
        self._options = {} if options is None else options
        known = inspect.signature(IsometricRegularizer).parameters.keys() - _SET_BY_THE_RUN
        if not isinstance(self._options, Mapping) or self._options.keys() - known:
            raise ValueError(
                f"regularizer_options must be a dict with keys among {sorted(known)}, "
                f"got {options!r}"
            )
        self._weight = None if weight is None else check_not_negative(weight, "regularizer_weight")
        self._unit = check_choice(parameters["weight_unit"], "weight_unit", ("spread", "bandwidth"))
        self._name = parameters["regularizer"]
        self.regularizer(1.0, 1, 1)

    def regularizer(self, bandwidth: float, latent_dim: int, n_ranks: int) -> tuple[Any, float]:
        """Return the regularizer and its weight at a standardized `bandwidth`."""
        if self._name is None:
            return None, 0.0
        name = check_choice(self._name, "regularizer, unless None,", _REGULARIZERS)
        regularizer = IsometricRegularizer(
            bandwidth, **_REGULARIZERS[name], **self._options, synchronize=n_ranks > 1
        )
        if self._weight is None:
            if not regularizer.scale_free:
                raise ValueError("regularizer_weight must be a number if not scale_free, got None")
            return regularizer, regularizer.default_weight(latent_dim)
        # The Chamfer distance is a squared length. Of the penalties only one has a unit at all.
        degree = 4 if name == "euclidean" and not regularizer.scale_free else 0
        unit = bandwidth if self._unit == "bandwidth" else 1
        return regularizer, self._weight * unit ** (2 - degree)


class Reconstruction(Objective):
    """Reproduce standardized clouds. Their unit `scale`, and `bandwidth`, are in the data's."""

    def __init__(
        self,
        networks: tuple[nn.Module, nn.Module],
        settings: LossSettings,
        scale: float,
        bandwidth: float,
        latent_dim: int,
        n_ranks: int,
    ) -> None:
        regularizer, weight = settings.regularizer(bandwidth / scale, latent_dim, n_ranks)
        super().__init__(regularizer_weight=weight)
        self.encoder, self.decoder = networks
        self.regularizer, self.scale = regularizer, scale
        self.evenness, self.augmentation = settings.evenness, copy.deepcopy(settings.augmentation)

    def forward(self, clouds: Tensor, step: Step) -> Tensor:
        """Return the loss of one batch."""
        given = clouds
        if self.augmentation is not None:
            # All ranks draw for the whole batch, so their number changes nothing.
            clouds = self.augmentation.move(clouds * self.scale, step.generator)
            given = self.augmentation.degrade(clouds, step.generator) / self.scale
            clouds = clouds / self.scale
        fading = max(0, 1 - step.index / (_EVENING_SHARE * step.n_steps))
        # The networks get copies, since a user's may work in place.
        codes = self.encoder(step.team.share(given).clone())
        loss = self._error(codes, step.team.share(clouds), fading * self.evenness)
        loss = step.record("loss", loss)
        if self.regularizer is None or not self.training:
            return loss
        try:
            penalty = self.regularizer(self.decoder, codes, random_state=step.rng)
        except ValueError as error:
            if step.index == 0:
                raise
            # It took these networks before, so their values have run away.
            raise FloatingPointError(f"the regularizer failed ({error})") from error
        step.record("distortion", self.regularizer.distortion)
        return loss + self.settled["regularizer_weight"] * penalty

    def validate(self, clouds: Tensor, rows: Tensor) -> Tensor:
        """Return the mean Chamfer distance."""
        return self._error(self.encoder(clouds.clone()), clouds, 0)

    def _error(self, codes: Tensor, clouds: Tensor, evenness: float) -> Tensor:
        decoded = self.decoder(codes.clone()).to(clouds.dtype)
        with dispatch.no_autocast():
            return reconstruction_loss(decoded, clouds, evenness)
