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

from pointcloud_manifold._validation import PathLike, RandomState
from pointcloud_manifold.learning._networks import check_given_again, load_weights, saved_dtype
from pointcloud_manifold.learning._parameters import (
    from_json,
    keep_arguments,
    parameters_as_json,
    parameters_from_json,
    to_json,
)
from pointcloud_manifold.learning.clouds import as_data_set
from pointcloud_manifold.learning.evaluation.part_scores import as_categories, as_parts, part_iou
from pointcloud_manifold.learning.labels import positions
from pointcloud_manifold.learning.tensor_file import read_file, with_prefix, write_file
from pointcloud_manifold.learning.training.config import DEFAULT_STEPS, Plan
from pointcloud_manifold.learning.training.objective import Objective, Step
from pointcloud_manifold.learning.training.run import start_run
from pointcloud_manifold.learning.units import EncoderInUnits, Units, check_output
from pointcloud_manifold.nn import SegmentationHead, SharedMLPEncoder

_FILE_KIND = "saved PartSegmenter"
#: More parts than this are taken to be something else, such as the points' indices.
MAX_PARTS = 4096
#: The settings of a run that this estimator does not offer.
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
        plan = Plan(self.get_params(deep=False) | _FIXED)
        encoder = copy.deepcopy(self.encoder).cpu().requires_grad_(False).eval()
        data = _as_input(clouds, encoder)
        labels = as_parts(parts, "parts", tuple(data.shape[:2]))
        classes = np.unique(labels)
        if len(classes) > MAX_PARTS:
            raise ValueError(f"parts must be of at most {MAX_PARTS:,} kinds, got {len(classes):,}")
        targets = np.searchsorted(classes, labels)
        names, groups = np.unique(as_categories(categories, len(data)), return_inverse=True)
        allowed = np.zeros((len(names), len(classes)), bool)
        allowed[groups[:, None], targets] = True
        n_features = encoder.point_features(data[:1]).shape[2]
        weights = list(encoder.state_dict().values())
        known = torch.from_numpy(targets)
        with start_run(self, plan, data, None, parts=known, encoder_weights=weights) as run:
            sizes = n_features, len(classes)
            head = SegmentationHead(*sizes, widths=self.widths, generator=run.generator)
            curves = run.train(_Segmentation(encoder, head, known), data, None)
        names = names[: 0 if categories is None else None]
        return self._adopt(encoder, head, classes, names, allowed, curves["loss"])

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
        data = _as_input(clouds, self.encoder_)
        allowed = np.ones((len(data), len(self.classes_)), bool)
        if categories is not None:
            given = as_categories(categories, len(data))
            if ((rows := positions(given, self._categories)) < 0).any():
                raise ValueError(
                    f"categories must be among those given to fit, {self._categories.tolist()}, "
                    f"got {given[rows < 0].tolist()[0]!r}"
                )
            allowed = self._allowed[rows]
        found = np.empty(data.shape[:2], np.intp)
        with torch.no_grad():
            for index, cloud in enumerate(data):
                scores = self.head_(self.encoder_.point_features(cloud[None]).float())[0]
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
            check_given_again(encoder, "encoder", own=header["encoder"] is None)
            state, unused = with_prefix("encoder/", tensors), torch.Generator()
            if encoder is None:
                encoder = SharedMLPEncoder(**header["encoder"], generator=unused)
            elif isinstance(encoder, EncoderInUnits):
                encoder = encoder.network
            network = copy.deepcopy(encoder).to("cpu", saved_dtype(state.values()))
            head = SegmentationHead(**header["head"], generator=unused).eval()
            load_weights(network, "encoder", state)
            load_weights(head, "the head", with_prefix("head/", tensors))
            whole = EncoderInUnits(network, Units(**with_prefix("units/", tensors)))
            whole.requires_grad_(False).eval()
            parameters = parameters_from_json(
                header["parameters"], {"encoder": copy.deepcopy(whole)}
            )
            classes, categories = (from_json(header[x], x) for x in ("classes", "categories"))
            allowed, curve = tensors["allowed"].numpy(), tensors["curve/loss"].numpy()
            return cls(**parameters)._adopt(whole, head, classes, categories, allowed, curve)

    def _adopt(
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


def _as_input(clouds: Tensor | ArrayLike, encoder: EncoderInUnits) -> Tensor:
    data, dim = as_data_set(clouds, "clouds"), len(encoder.units.centre)
    if data.shape[2] != dim:
        raise ValueError(
            f"clouds must have shape (N, n, {dim}), as the encoder's had, got {tuple(data.shape)}"
        )
    return data


class _Segmentation(Objective):
    def __init__(self, encoder: EncoderInUnits, head: SegmentationHead, parts: Tensor) -> None:
        super().__init__()
        self.encoder, self.head, self.parts = encoder, head, parts

    def forward(self, clouds: Tensor, step: Step) -> Tensor:
        """Return the cross-entropy of one batch."""
        scores = self.head(self.encoder.eval().point_features(clouds).float()).flatten(0, 1)
        parts = self.parts[step.rows].to(scores.device).flatten()
        return step.record("loss", nn.functional.cross_entropy(scores, parts))
