"""What the autoencoder and the embedding share once they are fitted, including their files."""

import copy
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pointcloud_manifold._validation import PathLike, as_shaped
from pointcloud_manifold.learning._parameters import parameters_as_json, parameters_from_json
from pointcloud_manifold.learning._units import DecoderInUnits, EncoderInUnits, Units
from pointcloud_manifold.learning.recipes.networks import (
    NetworkSpec,
    check_module_argument,
    load_weights,
)
from pointcloud_manifold.learning.tensor_file import read_file, with_prefix, write_file
from pointcloud_manifold.nn import Augmentation

if TYPE_CHECKING:
    from pointcloud_manifold.geometry import LatentSpace


class CodeEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """An encoder and, unless `n_points_` is zero, a decoder."""

    _FILE_KIND: ClassVar[str]
    _SPEC: ClassVar[type[NetworkSpec]] = NetworkSpec
    #: The names of the run's curves, and the attributes that hold them.
    _CURVES: ClassVar[dict[str, str]] = {
        "loss": "loss_curve_",
        "validation": "validation_curve_",
        "validation_steps": "validation_steps_",
    }

    loss_curve_: np.ndarray
    validation_curve_: np.ndarray | None
    validation_steps_: np.ndarray | None

    @functools.cached_property
    def latent_space_(self) -> "LatentSpace":
        """The codes as a geomstats manifold, with the Fisher metric pulled back by `decoder_`.

        It is built on first use, which imports geomstats.
        """
        self._check_has_decoder()
        from pointcloud_manifold.geometry import LatentSpace, PointCloudStatisticalManifold

        clouds = PointCloudStatisticalManifold(self.n_points_, self.ambient_dim_, self.bandwidth_)
        return LatentSpace(self.decoder_, self.latent_dim_, clouds)

    def save(self, path: PathLike) -> None:
        """Write the fitted model to one safetensors file, replacing `path` atomically.

        Parameters
        ----------
        path : str or path
        """
        check_is_fitted(self)
        write_file(path, self._FILE_KIND, *self._contents())

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        augmentation: Augmentation | None = None,
    ) -> Self:
        """Return the model that :meth:`save` wrote. Nothing is unpickled.

        Parameters
        ----------
        path : str or path
        encoder, decoder : torch.nn.Module, optional
            If the model had your own: modules built the same way. Copies get the saved weights.
        augmentation : pointcloud_manifold.nn.Augmentation, optional
            If the model had one of your own subclass.

        Returns
        -------
        estimator

        Examples
        --------
        >>> import numpy as np
        >>> import tempfile
        >>> from pointcloud_manifold.learning import PointCloudAutoencoder
        >>> clouds = np.random.default_rng(0).random((8, 20, 3))
        >>> model = PointCloudAutoencoder(n_steps=2, progress_bar=False).fit(clouds)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(f"{folder}/model.safetensors")
        ...     loaded = PointCloudAutoencoder.load(f"{folder}/model.safetensors")
        >>> np.allclose(loaded.transform(clouds), model.transform(clouds))
        True
        """
        modules = {"encoder": encoder, "decoder": decoder, "augmentation": augmentation}
        with read_file(path, cls._FILE_KIND) as (header, tensors):
            return cls._from_contents(header, tensors, modules)

    def __sklearn_clone__(self) -> Self:
        """Copy a user's networks together, which keeps the weights that they share tied."""
        networks = copy.deepcopy({"encoder": self.encoder, "decoder": self.decoder})
        return super().__sklearn_clone__().set_params(**networks)

    def __dir__(self) -> list[str]:
        """Leave out `latent_space_` until it is built, as notebooks read all that is listed."""
        names = set(object.__dir__(self)) - {"latent_space_"} | set(vars(self))
        return [name for name in names if hasattr(self, name)]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out `latent_space_`, so that unpickling does not import geomstats."""
        return {name: x for name, x in super().__getstate__().items() if name != "latent_space_"}

    def _set_fitted(
        self,
        spec: NetworkSpec,
        networks: tuple[nn.Module, nn.Module],
        units: Units,
        bandwidth: Any,
        n_points: int,
        curves: dict[str, np.ndarray],
    ) -> Self:
        self._spec, self.bandwidth_ = spec, bandwidth
        self.encoder_ = EncoderInUnits(networks[0], units).eval()
        self.decoder_: Any = DecoderInUnits(networks[1], units).eval() if n_points else None
        self.latent_dim_ = self._n_features_out = spec.latent_dim
        self.n_points_, self.ambient_dim_ = n_points, spec.ambient_dim
        for name, attribute in self._CURVES.items():
            setattr(self, attribute, curves.get(name))
        self.__dict__.pop("latent_space_", None)
        return self

    def _contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the header and the tensors of a file."""
        header = {
            "parameters": parameters_as_json(self),
            "blueprint": self._spec._asdict(),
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
        spec = cls._SPEC(**header["blueprint"])
        for part in ("encoder", "decoder"):
            check_module_argument(modules[part], part, was_own=part in spec.own)
        networks = spec.build(modules, torch.float32, torch.Generator())
        for part, network in zip(("encoder", "decoder"), networks, strict=True):
            load_weights(network, part, with_prefix(f"{part}/", tensors))
        units = Units(**with_prefix("units/", tensors))
        curves = {name: curve.numpy() for name, curve in with_prefix("curve/", tensors).items()}
        return model._set_fitted(
            spec, networks, units, header["bandwidth"], header["n_points"], curves
        )

    def _encode(self, clouds: Tensor | ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        data = self.encoder_.as_input(clouds)
        return self.encoder_.in_chunks(data, data.shape[-2])

    def _decode(self, codes: Tensor | ArrayLike) -> np.ndarray:
        self._check_has_decoder()
        return self.decoder_.in_chunks(
            as_shaped(codes, "codes", (self.latent_dim_,)), self.n_points_
        )

    def _check_has_decoder(self) -> None:
        check_is_fitted(self)
        if self.decoder_ is None:
            raise NotFittedError("the model has no decoder: fit it with a reconstruction_weight")
