"""What the autoencoder and the embedding share once they are fitted, including their files."""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pointcloud_manifold._validation import PathLike, as_shaped, check_count
from pointcloud_manifold.learning._units import DecoderInUnits, EncoderInUnits, Units
from pointcloud_manifold.learning.clouds import find_up_axis
from pointcloud_manifold.learning.recipes.networks import (
    NetworkSpec,
    check_module_argument,
    load_weights,
)
from pointcloud_manifold.learning.tensor_file import with_prefix
from pointcloud_manifold.learning.training._checkpoint import identify
from pointcloud_manifold.learning.training.objective import Objective
from pointcloud_manifold.learning.training.run import Run
from pointcloud_manifold.learning.training.trainable import Trainable
from pointcloud_manifold.nn import Augmentation

if TYPE_CHECKING:
    from pointcloud_manifold.geometry import LatentSpace

#: A fitted model is not trained further on data this many times as large as its own, or as small.
_OTHER_UNITS = 20


class CodeEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Trainable):
    """An encoder and, unless `n_points_` is zero, a decoder."""

    _SPEC: ClassVar[type[NetworkSpec]] = NetworkSpec
    _CURVES: ClassVar[dict[str, str]] = {
        "loss": "loss_curve_",
        "validation": "validation_curve_",
        "validation_steps": "validation_steps_",
    }

    up_axis_: int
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

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        augmentation: Augmentation | None = None,
    ) -> Self:
        """Return the model in a saved file or in a checkpoint. Nothing is unpickled.

        Parameters
        ----------
        path : str or path
            A file that :meth:`save` wrote, or a `checkpoint_dir`, even while its fit is running.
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
        return cls._load(path, modules)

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

    def _fit(
        self, clouds: Any, validation_clouds: Any, labels: tuple[Any, Any] | None = None
    ) -> Self:
        """Train on `clouds`. `labels` holds ``y`` and ``validation_labels``, if they are used."""
        check_count(self.n_turns, "n_turns")
        default = self.up_axis_ if self._is_warm else 2
        up_axis = find_up_axis(self.up_axis, clouds, self.augmentation, default)

        def start(model: Self, run: Run) -> Objective:
            model.up_axis_ = up_axis
            return model._start(run)

        # Only the default views of format versions 1 and 2 turn about this axis in training.
        of_views = up_axis if self.augmentation is None else 2
        self._train(start, clouds, validation_clouds, labels, up_axis=of_views)
        self.__dict__.pop("latent_space_", None)
        return self

    def _start(self, run: Run) -> Objective:
        """Call :meth:`_start_networks`, and return the objective that trains those networks.

        It is called on a copy of the estimator, for each of the ``n_init`` runs.
        """
        raise NotImplementedError

    def _start_networks(self, spec: NetworkSpec, run: Run) -> tuple[nn.Module, nn.Module]:
        """Return the encoder and the decoder to train, and make them this estimator's own."""
        if run.is_warm:
            self._check_same_networks(spec)
            spec, n_points = self._spec, self.n_points_
            decoder = self.decoder_.network if n_points else nn.Identity()
            networks = copy.deepcopy((self.encoder_.network, decoder))
            nn.ModuleList(networks).to("cpu", run.config.dtype)
        else:
            networks, n_points = spec.start(run.settings, run)
        self._set_networks(spec, networks, run.units, run.bandwidth if n_points else None, n_points)
        return networks

    def _units_for(self, sample: Tensor) -> Units:
        units = Units.of(sample)
        if not self._is_warm:
            return units
        earlier = copy.deepcopy(self.encoder_.units).cpu()
        if sample.shape[2] != self.ambient_dim_:
            raise ValueError(
                f"warm_start needs clouds in the model's {self.ambient_dim_} dimensions, "
                f"got {sample.shape[2]}"
            )
        size = float(earlier.remove(sample, torch.float32).square().mean().sqrt())
        if not 1 / _OTHER_UNITS < size < _OTHER_UNITS:
            raise ValueError(
                "warm_start needs clouds in the place and units of the first fit, got ones that "
                f"lie {size:.3g} times as far from its centre"
            )
        return earlier

    def _check_same_networks(self, spec: NetworkSpec) -> None:
        """Refuse parameters that describe other networks than the fitted ones."""
        names = spec._asdict().keys() & self.get_params(deep=False).keys() - {"n_points"} | {"own"}
        pairs = {name: (getattr(self._spec, name), getattr(spec, name)) for name in sorted(names)}
        pairs["a decoder"] = bool(self._spec.n_points), bool(spec.n_points)
        for name, (fitted, asked) in pairs.items():
            if identify({name: fitted}) != identify({name: asked}):
                raise ValueError(
                    f"warm_start keeps the fitted networks, but {name} is {fitted!r} for those "
                    f"and {asked!r} now"
                )

    def _set_networks(
        self,
        spec: NetworkSpec,
        networks: tuple[nn.Module, nn.Module],
        units: Any,
        bandwidth: Any,
        n_points: int,
    ) -> None:
        self._spec, self.bandwidth_ = spec, bandwidth
        self.encoder_ = EncoderInUnits(networks[0], units).eval()
        self.decoder_: Any = DecoderInUnits(networks[1], units).eval() if n_points else None
        self.latent_dim_ = self._n_features_out = spec.latent_dim
        self.n_points_, self.ambient_dim_ = n_points, spec.ambient_dim

    def _weights(self) -> dict[str, Tensor]:
        tensors = self.encoder_.weights()
        if self.decoder_ is not None:
            tensors |= self.decoder_.network.state_dict(prefix="decoder/")
        return tensors

    def _contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        header, tensors = super()._contents()
        header |= {
            "blueprint": self._spec._asdict(),
            "bandwidth": self.bandwidth_,
            "n_points": self.n_points_,
            "up_axis": self.up_axis_,
        }
        return header, tensors

    @classmethod
    def _from_contents(
        cls, header: dict[str, Any], tensors: dict[str, Tensor], modules: Mapping[str, Any]
    ) -> Self:
        model = super()._from_contents(header, tensors, modules)
        fields = inspect.signature(cls._SPEC).parameters
        spec = cls._SPEC(**cls._earlier(fields) | header["blueprint"])
        for part in ("encoder", "decoder"):
            check_module_argument(modules[part], part, was_own=part in spec.own)
        networks = spec.build(modules, torch.float32, torch.Generator())
        for part, network in zip(("encoder", "decoder"), networks, strict=True):
            load_weights(network, part, with_prefix(f"{part}/", tensors))
        units = Units(**with_prefix("units/", tensors))
        model._set_networks(spec, networks, units, header["bandwidth"], header["n_points"])
        model.up_axis_ = header.get("up_axis", getattr(model.augmentation, "up_axis", 2))
        return model

    def _encode(self, clouds: Any) -> np.ndarray:
        """Return the codes, pooled over the ``n_turns``."""
        check_is_fitted(self)
        n_turns = check_count(self.n_turns, "n_turns")
        up_axis = find_up_axis(self.up_axis, clouds, default=self.up_axis_)
        return self._map_clouds(
            clouds, lambda batch: self.encoder_.pooled_over_turns(batch, n_turns, up_axis)
        )

    def _decode(self, codes: Tensor | ArrayLike) -> np.ndarray:
        self._check_has_decoder()
        return self.decoder_.in_chunks(
            as_shaped(codes, "codes", (self.latent_dim_,)), self.n_points_
        )

    def _check_has_decoder(self) -> None:
        check_is_fitted(self)
        if self.decoder_ is None:
            raise NotFittedError("the model has no decoder: fit it with a reconstruction_weight")
