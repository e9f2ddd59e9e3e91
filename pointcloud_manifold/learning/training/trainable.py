"""The base of the estimators that train networks: what the trainer asks, and their files."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pointcloud_manifold._progress import progress_bars
from pointcloud_manifold._validation import PathLike, check_flag
from pointcloud_manifold.learning._parameters import parameters_as_json, parameters_from_json
from pointcloud_manifold.learning._units import Units
from pointcloud_manifold.learning.tensor_file import with_prefix, write_file
from pointcloud_manifold.learning.training._checkpoint import digest, read_model
from pointcloud_manifold.learning.training.run import Run, Start, start_run


class Trainable(BaseEstimator):
    """An estimator that the trainer can fit, checkpoint and save."""

    _FILE_KIND: ClassVar[str]
    #: The names of the run's curves, and the attributes that hold them.
    _CURVES: ClassVar[dict[str, str]] = {"loss": "loss_curve_"}
    #: What the settings were in format versions 1 and 2: each parameter that is new or has a new
    #: default, and each new field of the networks' specification. Saved models take from here what
    #: their files lack. A checkpoint that began then resumes with these in place of the defaults.
    _EARLIER_SETTINGS: ClassVar[dict[str, Any]] = {}

    loss_curve_: np.ndarray

    def save(self, path: PathLike) -> None:
        """Write the fitted model to one safetensors file, replacing `path` atomically.

        Parameters
        ----------
        path : str or path
        """
        check_is_fitted(self)
        write_file(path, self._FILE_KIND, *self._contents())

    def _train(
        self,
        start: Start,
        clouds: Any,
        validation_clouds: Any = None,
        labels: Any = None,
        **inputs: Any,
    ) -> Self:
        """Train copies of this estimator, and only then take over the best one's attributes."""
        with self._bars(), start_run(self, clouds, validation_clouds, labels, inputs) as run:
            model = run.train(start)
        parameters = self.get_params(deep=False)
        self.__dict__ |= {name: x for name, x in vars(model).items() if name not in parameters}
        return self

    def _bars(self) -> AbstractContextManager[None]:
        """Return a context that hides the progress bars, unless ``progress_bar`` is set."""
        return nullcontext() if self.progress_bar else progress_bars(False)

    def _map_clouds(self, clouds: Any, function: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Apply `function` to a user's `clouds` in checked batches, under a progress bar."""
        check_is_fitted(self)
        with self._bars():
            return self.encoder_.map_clouds(clouds, function)

    def _settings(self) -> dict[str, Any]:
        """Return the parameters, with any training settings that the estimator does not offer."""
        return self.get_params(deep=False)

    @property
    def _is_warm(self) -> bool:
        """Whether ``fit`` goes on with the networks that the estimator has."""
        return check_flag(self.warm_start, "warm_start") and hasattr(self, "encoder_")

    def _warm_digest(self) -> str | None:
        """Return a digest of the weights that ``fit`` goes on with, or None if it starts anew."""
        return digest(self._weights().values()) if self._is_warm else None

    def _weights(self) -> dict[str, Tensor]:
        """Return the state of the fitted networks, by the names that it has in a file."""
        raise NotImplementedError

    def _units_for(self, sample: Tensor) -> Units | None:
        """Return the units in which the objective takes clouds; None for the data's own."""
        return None

    def _finish(self, run: Run) -> None:
        """Set the attributes that depend on trained networks: for each checkpoint, and at the end.

        The networks are in evaluation mode, and may be on the training device.
        """

    def _set_curves(self, curves: Mapping[str, np.ndarray]) -> None:
        for name, attribute in self._CURVES.items():
            setattr(self, attribute, curves.get(name))

    def _contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the header and the tensors of a file. Subclasses add to them."""
        curves = {name: getattr(self, attribute) for name, attribute in self._CURVES.items()}
        tensors = {f"curve/{name}": torch.tensor(x) for name, x in curves.items() if x is not None}
        return {"parameters": parameters_as_json(self)}, tensors | self._weights()

    @classmethod
    def _from_contents(
        cls, header: dict[str, Any], tensors: dict[str, Tensor], modules: Mapping[str, Any]
    ) -> Self:
        """Undo :meth:`_contents`, given the user's own `modules` again."""
        saved = parameters_from_json(header["parameters"], modules)
        model = cls(**cls._earlier(cls._get_param_names()) | saved)
        model._set_curves({name: x.numpy() for name, x in with_prefix("curve/", tensors).items()})
        return model

    @classmethod
    def _load(cls, path: PathLike, modules: Mapping[str, Any]) -> Self:
        """Return the model in a saved file or a checkpoint."""
        with read_model(path, cls._FILE_KIND) as (header, tensors):
            return cls._from_contents(header, tensors, modules)

    @classmethod
    def _earlier(cls, names: Any) -> dict[str, Any]:
        """Return those of the earlier settings that are among `names`."""
        return {name: x for name, x in cls._EARLIER_SETTINGS.items() if name in names}
