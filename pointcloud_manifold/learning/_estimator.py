"""What the estimators of codes share once they are fitted: networks in units, and files."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pointcloud_manifold._validation import as_cloud, as_shaped
from pointcloud_manifold.learning._networks import Blueprint
from pointcloud_manifold.learning._parameters import parameters_as_json, parameters_from_json
from pointcloud_manifold.learning.tensor_file import with_prefix
from pointcloud_manifold.learning.units import DecoderInUnits, EncoderInUnits, Units

if TYPE_CHECKING:
    from pointcloud_manifold.geometry import LatentSpace


class CodeEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """An encoder and, unless `n_points_` is zero, a decoder."""

    _BLUEPRINT: ClassVar[type[Blueprint]] = Blueprint
    #: The run's curves, and the attributes that hold them.
    _CURVES: ClassVar[dict[str, str]] = {
        "loss": "loss_curve_",
        "validation": "validation_curve_",
        "validation_steps": "validation_steps_",
    }

    loss_curve_: np.ndarray
    validation_curve_: np.ndarray | None
    validation_steps_: np.ndarray | None
    _latent_space: "LatentSpace | None"

    def __sklearn_clone__(self) -> Self:
        """Copy a user's networks together, which keeps the weights that they share tied."""
        parameters = self.get_params(deep=False)
        networks = copy.deepcopy({part: parameters[part] for part in ("encoder", "decoder")})
        return super().__sklearn_clone__().set_params(**networks)

    def __dir__(self) -> list[str]:
        """Leave out `latent_space_` until it is built: a notebook reads all that is listed."""
        names = set(object.__dir__(self))
        if getattr(self, "_latent_space", None) is None:
            names.discard("latent_space_")
        return [name for name in names if hasattr(self, name)]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out `latent_space_`, so that unpickling does not import geomstats."""
        return {**super().__getstate__(), "_latent_space": None}

    def _adopt(
        self,
        blueprint: Blueprint,
        encoder: nn.Module,
        decoder: nn.Module,
        units: Units,
        bandwidth: Any,
        n_points: int,
        curves: dict[str, np.ndarray],
    ) -> Self:
        """Set the fitted attributes."""
        self._blueprint = blueprint
        self.encoder_ = EncoderInUnits(encoder, units).eval()
        # Each has its own units, so that either can be moved to another device.
        self.decoder_: Any = (
            DecoderInUnits(decoder, copy.deepcopy(units)).eval() if n_points else None
        )
        self.bandwidth_ = bandwidth
        self.latent_dim_ = self._n_features_out = blueprint.latent_dim
        self.n_points_, self.ambient_dim_ = n_points, blueprint.ambient_dim
        for name, attribute in self._CURVES.items():
            setattr(self, attribute, curves.get(name))
        self._latent_space = None
        return self

    def _contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the header and the tensors of a file."""
        check_is_fitted(self)
        header = {
            "parameters": parameters_as_json(self),
            "blueprint": self._blueprint._asdict(),
            "bandwidth": self.bandwidth_,
            "n_points": self.n_points_,
        }
        tensors = self.encoder_.units.state_dict(prefix="units/")
        tensors |= self.encoder_.network.state_dict(prefix="encoder/")
        if self.decoder_ is not None:
            tensors |= self.decoder_.network.state_dict(prefix="decoder/")
        for name, attribute in self._CURVES.items():
            if (curve := getattr(self, attribute)) is not None:
                tensors[f"curve/{name}"] = torch.tensor(curve)
        return header, tensors

    @classmethod
    def _from_contents(
        cls, header: dict[str, Any], tensors: dict[str, Tensor], modules: Mapping[str, Any]
    ) -> Self:
        """Undo :meth:`_contents`, given the user's own `modules` again."""
        model = cls(**parameters_from_json(header["parameters"], modules))
        blueprint = cls._BLUEPRINT(**header["blueprint"])
        encoder, decoder = blueprint.restore(modules, tensors)
        units, curves = Units(**with_prefix("units/", tensors)), with_prefix("curve/", tensors)
        arrays = {name: curve.numpy() for name, curve in curves.items()}
        bandwidth, n_points = header["bandwidth"], header["n_points"]
        return model._adopt(blueprint, encoder, decoder, units, bandwidth, n_points, arrays)

    def _as_in_fit(self, clouds: Tensor | ArrayLike) -> Tensor:
        check_is_fitted(self)
        data = as_cloud(clouds, "clouds")
        if data.shape[-1] != self.ambient_dim_:
            raise ValueError(
                f"clouds must have shape (..., n_points, {self.ambient_dim_}) as in fit, "
                f"got {tuple(data.shape)}"
            )
        return data

    def _encode(self, clouds: Tensor | ArrayLike) -> np.ndarray:
        data = self._as_in_fit(clouds)
        return self.encoder_.in_chunks(data, data.shape[-2])

    def _decode(self, codes: Tensor | ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        data = as_shaped(codes, "codes", (self.latent_dim_,))
        return self.decoder_.in_chunks(data, self.n_points_)

    def _pulled_back_space(self) -> "LatentSpace":
        check_is_fitted(self)
        if self._latent_space is None:
            from pointcloud_manifold.geometry import LatentSpace, PointCloudStatisticalManifold

            clouds = PointCloudStatisticalManifold(
                self.n_points_, self.ambient_dim_, bandwidth=self.bandwidth_
            )
            self._latent_space = LatentSpace(self.decoder_, self.latent_dim_, clouds)
        return self._latent_space
