"""Part segmentation on a frozen encoder, as a scikit-learn estimator."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._validation import PathLike, RandomState
from pointcloud_manifold.learning._parameters import (
    from_json,
    keep_arguments,
    parameters_as_json,
    parameters_from_json,
    to_json,
)
from pointcloud_manifold.learning._units import EncoderInUnits, Units, check_output
from pointcloud_manifold.learning.clouds import as_data_set
from pointcloud_manifold.learning.evaluation.part_scores import part_iou
from pointcloud_manifold.learning.labels import as_classes, as_labels, as_parts, positions
from pointcloud_manifold.learning.recipes.networks import check_module_argument, load_weights
from pointcloud_manifold.learning.tensor_file import read_file, with_prefix, write_file
from pointcloud_manifold.learning.training.config import DEFAULT_STEPS, TrainingConfig
from pointcloud_manifold.learning.training.objective import Objective, Step
from pointcloud_manifold.learning.training.run import start_run
from pointcloud_manifold.nn import SegmentationHead, SharedMLPEncoder

_FILE_KIND = "saved PartSegmenter"
#: Labels of more kinds than this are taken to be something else, such as the points' indices.
_MAX_PARTS = 4096
#: The training settings that this estimator does not offer as parameters.
_FIXED = {
    "schedule": "linear",
    "betas": (0.9, 0.99),
    "weight_decay": 0,
    "validation_fraction": 0,
    "validate_every": None,
    "devices": 1,
    "num_nodes": 1,
    "precision": "32-true",
}


class PartSegmenter(BaseEstimator):
    """Label each point with its part, by a head that is trained on a frozen encoder.

    Adam minimizes the cross-entropy of a :class:`~pointcloud_manifold.nn.SegmentationHead`.

    Parameters
    ----------
    encoder : torch.nn.Module
        The `encoder_` of a fitted :class:`WassersteinEmbedding`. A copy of it is kept.
    widths : sequence of int, default=(256, 128)
        Of the head's hidden layers. Its output has an entry for each part in the training set.
    n_steps, n_epochs, batch_size, learning_rate, checkpoint_dir, checkpoint_every
        As for :class:`PointCloudAutoencoder`.
    accelerator, progress_bar, random_state
        Likewise.

    Attributes
    ----------
    encoder_, head_ : torch.nn.Module
    classes_ : ndarray
        The parts, in the order of the head's outputs.
    loss_curve_ : ndarray, shape (n_steps,)

    References
    ----------
    Katageri et al., "Metric Learning for 3D Point Clouds Using Optimal Transport", Appendix A.

    Examples
    --------
    >>> import numpy as np
    >>> import pointcloud_manifold as pcm
    >>> from pointcloud_manifold.learning import PartSegmenter
    >>> clouds = np.random.default_rng(0).random((8, 20, 3))
    >>> parts = np.where(clouds[..., 2] > 0.5, "top", "leg")
    >>> quick = {"progress_bar": False, "random_state": 0}
    >>> encoder = pcm.learning.WassersteinEmbedding(16, n_steps=2, **quick).fit(clouds).encoder_
    >>> model = PartSegmenter(encoder, n_steps=30, **quick).fit(clouds, parts)
    >>> model.predict(clouds).shape, model.score(clouds, parts) > 0.7
    ((8, 20), True)
    """

    def __init__(
        self,
        encoder: nn.Module,
        *,
        widths: Sequence[int] = (256, 128),
        n_steps: int = DEFAULT_STEPS,
        n_epochs: int | None = None,
        batch_size: int = 16,
        learning_rate: float = 5e-3,
        checkpoint_dir: PathLike | None = None,
        checkpoint_every: int = 500,
        accelerator: str = "cpu",
        progress_bar: bool = True,
        random_state: RandomState = None,
    ) -> None:
        keep_arguments(self, locals())

    def fit(self, clouds: Tensor | ArrayLike, parts: Any, categories: Any = None) -> Self:
        """Train a new head.

        Parameters
        ----------
        clouds : array-like, shape (N, n, D)
        parts : array-like, shape (N, n)
            Whole numbers or text, of up to 4,096 kinds.
        categories : array-like, shape (N,), optional
            Lets :meth:`predict` keep to the parts of a shape's category.

        Returns
        -------
        self
        """
        if not isinstance(self.encoder, EncoderInUnits):
            raise ValueError(
                "encoder must be the encoder_ of a fitted WassersteinEmbedding, "
                f"got a {type(self.encoder).__name__}"
            )
        config = TrainingConfig(self.get_params(deep=False) | _FIXED)
        encoder = copy.deepcopy(self.encoder).cpu().requires_grad_(False).eval()
        data = encoder.as_input(as_data_set(clouds, "clouds"))
        labels = as_parts(parts, "parts", tuple(data.shape[:2]))
        classes = np.unique(labels)
        check_size(len(classes), "different labels in parts", _MAX_PARTS)
        targets = torch.from_numpy(np.searchsorted(classes, labels))
        names, groups = np.zeros(0, np.int64), np.zeros(len(data), np.int64)
        if categories is not None:
            names, groups = as_classes(categories, "categories", len(data))
        allowed = np.zeros((groups.max() + 1, len(classes)), bool)
        allowed[groups[:, None], targets.numpy()] = True
        weights = list(encoder.state_dict().values())
        with start_run(self, config, data, None, parts=targets, encoder_weights=weights) as run:
            sizes = encoder.point_features(data[:1]).shape[2], len(classes)
            head = SegmentationHead(*sizes, widths=self.widths, generator=run.generator)
            curves = run.train(_Segmentation(encoder, head, targets))
        return self._set_fitted(encoder, head, classes, names, allowed, curves["loss"])

    def predict(self, clouds: Tensor | ArrayLike, categories: Any = None) -> np.ndarray:
        """Return the part of each point.

        Parameters
        ----------
        clouds : array-like, shape (N, n, D)
        categories : array-like, shape (N,), optional
            If given, each shape gets only parts that its category had in :meth:`fit`.

        Returns
        -------
        ndarray, shape (N, n)
        """
        check_is_fitted(self)
        data = self.encoder_.as_input(as_data_set(clouds, "clouds"))
        allowed = np.ones((len(data), len(self.classes_)), bool)
        if categories is not None:
            given = as_labels(categories, "categories", len(data))
            if ((rows := positions(given, self._categories)) < 0).any():
                raise ValueError(
                    f"categories must be among those given to fit, {self._categories.tolist()}, "
                    f"got {given[rows < 0].tolist()[0]!r}"
                )
            allowed = self._allowed[rows]
        found = np.empty(data.shape[:2], np.intp)
        with torch.no_grad():
            for index, cloud in enumerate(data):
                features = self.encoder_.point_features(
                    cloud[None].to(self.encoder_.units.scale.device)
                )
                scores = self.head_(features.to(next(self.head_.parameters())))[0].cpu()
                scores = check_output(scores, "clouds").numpy()
                found[index] = np.where(allowed[index], scores, -np.inf).argmax(1)
        return self.classes_[found]

    def score(self, clouds: Tensor | ArrayLike, parts: Any, categories: Any = None) -> float:
        """Return the instance mIoU of :meth:`predict`, from :func:`part_iou`.

        Parameters
        ----------
        clouds, parts, categories : array-like
            As for :meth:`fit`.

        Returns
        -------
        float
        """
        return part_iou(parts, self.predict(clouds, categories), categories).instance_iou

    def save(self, path: PathLike) -> None:
        """Write the fitted model and its encoder to one safetensors file, atomically.

        Parameters
        ----------
        path : str or path
        """
        check_is_fitted(self)
        network = self.encoder_.network
        header = {
            "parameters": parameters_as_json(self),
            "encoder": network.sizes if type(network) is SharedMLPEncoder else None,
            "head": self.head_.sizes,
            "classes": to_json(self.classes_, "parts"),
            "categories": to_json(self._categories, "categories"),
        }
        tensors = {
            "allowed": torch.tensor(self._allowed),
            "curve/loss": torch.tensor(self.loss_curve_),
        }
        modules = {"units": self.encoder_.units, "encoder": network, "head": self.head_}
        for name, module in modules.items():
            tensors |= module.state_dict(prefix=f"{name}/")
        write_file(path, _FILE_KIND, header, tensors)

    @classmethod
    def load(cls, path: PathLike, *, encoder: nn.Module | None = None) -> Self:
        """Return the model that :meth:`save` wrote. Nothing is unpickled.

        Parameters
        ----------
        path : str or path
        encoder : torch.nn.Module, optional
            If the embedding had an encoder of your own class: one built the same way, or the
            `encoder_` that holds it. A copy gets the saved weights.

        Returns
        -------
        PartSegmenter
        """
        with read_file(path, _FILE_KIND) as (header, tensors):
            check_module_argument(encoder, "encoder", was_own=header["encoder"] is None)
            if encoder is None:
                encoder = SharedMLPEncoder(**header["encoder"], generator=torch.Generator())
            network = copy.deepcopy(
                encoder.network if isinstance(encoder, EncoderInUnits) else encoder
            )
            load_weights(network, "encoder", with_prefix("encoder/", tensors))
            encoder = EncoderInUnits(network, Units(**with_prefix("units/", tensors)))
            encoder.requires_grad_(False).eval()
            head = SegmentationHead(**header["head"], generator=torch.Generator()).eval()
            load_weights(head, "the head", with_prefix("head/", tensors))
            given = {"encoder": copy.deepcopy(encoder)}
            model = cls(**parameters_from_json(header["parameters"], given))
            classes, categories = (from_json(header[x], x) for x in ("classes", "categories"))
            allowed, curve = tensors["allowed"].numpy(), tensors["curve/loss"].numpy()
            return model._set_fitted(encoder, head, classes, categories, allowed, curve)

    def _set_fitted(
        self,
        encoder: EncoderInUnits,
        head: SegmentationHead,
        classes: np.ndarray,
        categories: np.ndarray,
        allowed: np.ndarray,
        loss_curve: np.ndarray,
    ) -> Self:
        """Set the fitted attributes; `allowed` says which classes each category has."""
        self.encoder_, self.head_, self.classes_ = encoder, head, classes
        self._categories, self._allowed, self.loss_curve_ = categories, allowed, loss_curve
        return self


class _Segmentation(Objective):
    def __init__(self, encoder: EncoderInUnits, head: SegmentationHead, parts: Tensor) -> None:
        super().__init__()
        self.encoder, self.head, self.parts = encoder, head, parts

    def forward(self, clouds: Tensor, step: Step) -> Tensor:
        """Return the cross-entropy of one batch."""
        scores = self.head(self.encoder.eval().point_features(clouds).float()).flatten(0, 1)
        parts = self.parts[step.rows].to(scores.device).flatten()
        return step.record("loss", nn.functional.cross_entropy(scores, parts))
