"""Part segmentation on a frozen encoder, as a scikit-learn estimator."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import PathLike, RandomState
from pointcloud_manifold.learning._parameters import from_json, keep_arguments, to_json
from pointcloud_manifold.learning._units import EncoderInUnits, Units, check_output
from pointcloud_manifold.learning.evaluation.part_scores import part_iou
from pointcloud_manifold.learning.labels import as_classes, as_labels, as_parts, positions
from pointcloud_manifold.learning.recipes.networks import check_module_argument, load_weights
from pointcloud_manifold.learning.sources import CloudSource
from pointcloud_manifold.learning.tensor_file import with_prefix
from pointcloud_manifold.learning.training._checkpoint import digest
from pointcloud_manifold.learning.training.config import DEFAULT_STEPS
from pointcloud_manifold.learning.training.objective import Objective, Step
from pointcloud_manifold.learning.training.run import Run
from pointcloud_manifold.learning.training.trainable import Trainable
from pointcloud_manifold.nn import SegmentationHead, SharedMLPEncoder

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


class PartSegmenter(Trainable):
    """Label each point with its part, by a head that is trained on a frozen encoder.

    Adam minimizes the cross-entropy of a :class:`~pointcloud_manifold.nn.SegmentationHead`.

    Parameters
    ----------
    encoder : torch.nn.Module
        The `encoder_` of a fitted :class:`WassersteinEmbedding`. A copy of it is kept.
    widths : sequence of int, default=(256, 128)
        Of the head's hidden layers. Its output has an entry for each part in the training set.
    warm_start : bool, default=False
        Whether :meth:`fit` trains the fitted head further, on the encoder and the parts it has.
    n_points, n_steps, n_epochs, batch_size, learning_rate, checkpoint_dir, checkpoint_every
        As for :class:`PointCloudAutoencoder`.
    accelerator, progress_bar, logger, callbacks, random_state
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

    _FILE_KIND = "saved PartSegmenter"

    def __init__(
        self,
        encoder: nn.Module,
        *,
        widths: Sequence[int] = (256, 128),
        n_points: int | None = None,
        warm_start: bool = False,
        n_steps: int = DEFAULT_STEPS,
        n_epochs: int | None = None,
        batch_size: int = 16,
        learning_rate: float = 5e-3,
        checkpoint_dir: PathLike | None = None,
        checkpoint_every: int = 500,
        accelerator: str = "cpu",
        progress_bar: bool = True,
        logger: Any = None,
        callbacks: Any = None,
        random_state: RandomState = None,
    ) -> None:
        keep_arguments(self, locals())

    def fit(self, clouds: Any, parts: Any = None, categories: Any = None) -> Self:
        """Train the head. If that fails, the estimator stays as it was.

        Parameters
        ----------
        clouds : array-like of shape (N, n, D), list, Dataset or DataLoader
            They may differ in size, or stay on the disk: see :doc:`/training`.
        parts : array-like of shape (N, n), or a list of an array for each cloud, optional
            Whole numbers or text, of up to 4,096 kinds. By default, those in a Dataset's items.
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
        is_warm, source = self._is_warm, CloudSource.data_set(clouds, "clouds")
        encoder = copy.deepcopy(self.encoder_ if is_warm else self.encoder)
        encoder.cpu().requires_grad_(False).eval()
        first = source.subset(np.arange(1))
        _, n_points, n_features = encoder.map_clouds(first, encoder.point_features).shape
        if source.n_points and parts is not None:
            parts = as_parts(parts, "parts", (len(source), source.n_points))
        present = self._read_parts(source, parts, np.unique)
        classes, names, allowed = self._parts_by_category(present, categories)

        def start(model: Self, run: Run) -> Objective:
            if is_warm:
                head = copy.deepcopy(self.head_)
            else:
                sizes = n_features, len(classes)
                head = SegmentationHead(*sizes, widths=self.widths, generator=run.generator)
            model._set_fitted(encoder, head, classes, names, allowed)
            return _Segmentation(encoder, head, classes)

        identity: dict[str, Any] = {"encoder_weights": list(encoder.state_dict().values())}
        if self.checkpoint_dir is not None and parts is not None:
            targets = digest(torch.tensor(np.searchsorted(classes, each)) for each in parts)
            identity["parts"] = f"{(len(source), n_points)} of torch.int64 with digest {targets}"
        self._train(start, source, **identity)
        # A finished checkpoint may hold other categories, which have no part in training.
        self._set_fitted(self.encoder_, self.head_, classes, names, allowed)
        return self

    def predict(self, clouds: Any, categories: Any = None) -> np.ndarray:
        """Return the part of each point.

        Parameters
        ----------
        clouds : array-like of shape (N, n, D), or any other kind that :meth:`fit` takes
        categories : array-like, shape (N,), optional
            If given, each shape gets only parts that its category had in :meth:`fit`.

        Returns
        -------
        ndarray, shape (N, n)
            For clouds of unequal sizes, N objects: an array for each cloud.
        """
        check_is_fitted(self)
        data = CloudSource.data_set(clouds, "clouds")
        allowed = np.ones((len(data), len(self.classes_)), bool)
        if categories is not None:
            given = as_labels(categories, "categories", len(data))
            if ((rows := positions(given, self._categories)) < 0).any():
                raise ValueError(
                    f"categories must be among those given to fit, {self._categories.tolist()}, "
                    f"got {given[rows < 0].tolist()[0]!r}"
                )
            allowed = self._allowed[rows]
        masks = iter(torch.from_numpy(allowed))

        def best_parts(batch: Tensor) -> Tensor:
            features = self.encoder_.point_features(batch).to(next(self.head_.parameters()))
            # The head takes one cloud at a time, as it may have thousands of scores for a point.
            scores = (check_output(self.head_(x[None])[0].cpu(), "clouds") for x in features)
            return torch.stack([x.where(next(masks), -torch.inf).argmax(1) for x in scores])

        best = self._map_clouds(data, best_parts)
        if best.dtype == object:
            return np.fromiter(map(self.classes_.take, best), object)
        return self.classes_[best]

    def score(self, clouds: Any, parts: Any = None, categories: Any = None) -> float:
        """Return the instance mIoU of :meth:`predict`, from :func:`part_iou`.

        Parameters
        ----------
        clouds, parts, categories
            As for :meth:`fit`.

        Returns
        -------
        float
        """
        predicted = self.predict(clouds, categories)
        if parts is None:
            parts = self._read_parts(CloudSource.data_set(clouds, "clouds"), None, np.asarray)
        return part_iou(parts, predicted, categories).instance_iou

    @classmethod
    def load(cls, path: PathLike, *, encoder: nn.Module | None = None) -> Self:
        """Return the model in a saved file or in a checkpoint. Nothing is unpickled.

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
        return cls._load(path, {"encoder": encoder})

    def _read_parts(
        self, source: CloudSource, parts: Any, function: Callable[[np.ndarray], np.ndarray]
    ) -> list[np.ndarray]:
        """Give `source` its `parts`, or if None its items' own; return `function` of each."""
        source.set_parts(parts)
        with (
            self._bars(),
            progress("Reading parts", len(source)) as bar,
            contextlib.closing(source),
        ):
            each = (x for items in source.read_rows(range(len(source))) for x in items.labels)
            return list(map(function, bar.each(each)))

    def _parts_by_category(
        self, present: list[np.ndarray], categories: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the parts, the categories, and which of the parts each category has.

        `present` holds the distinct parts of each cloud.
        """
        classes = np.unique(np.concatenate(present))
        check_size(len(classes), "different labels in parts", _MAX_PARTS)
        if self._is_warm:
            if len(new := classes[positions(classes, self.classes_) < 0]):
                raise ValueError(
                    f"warm_start needs parts among the fitted {self.classes_.tolist()}, "
                    f"got {new.tolist()}"
                )
            if categories is None:
                return self.classes_, self._categories, self._allowed
            classes = self.classes_
        names, groups = np.zeros(0, np.int64), np.zeros(len(present), np.int64)
        if categories is not None:
            names, groups = as_classes(categories, "categories", len(present))
        allowed = np.zeros((groups.max() + 1, len(classes)), bool)
        for group, parts in zip(groups, present, strict=True):
            allowed[group, np.searchsorted(classes, parts)] = True
        return classes, names, allowed

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | _FIXED

    def _contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        header, tensors = super()._contents()
        network = self.encoder_.network
        header |= {
            "encoder": network.sizes if type(network) is SharedMLPEncoder else None,
            "head": self.head_.sizes,
            "classes": to_json(self.classes_, "parts"),
            "categories": to_json(self._categories, "categories"),
        }
        return header, tensors | {"allowed": torch.tensor(self._allowed)}

    def _weights(self) -> dict[str, Tensor]:
        return self.encoder_.weights() | self.head_.state_dict(prefix="head/")

    @classmethod
    def _from_contents(
        cls, header: dict[str, Any], tensors: dict[str, Tensor], modules: Mapping[str, Any]
    ) -> Self:
        network = modules["encoder"]
        if isinstance(network, EncoderInUnits):
            network = network.network
        else:
            check_module_argument(network, "encoder", was_own=header["encoder"] is None)
        if network is None:
            network = SharedMLPEncoder(**header["encoder"], generator=torch.Generator())
        network = copy.deepcopy(network)
        load_weights(network, "encoder", with_prefix("encoder/", tensors))
        encoder = EncoderInUnits(network, Units(**with_prefix("units/", tensors)))
        encoder.requires_grad_(False).eval()
        head = SegmentationHead(**header["head"], generator=torch.Generator()).eval()
        load_weights(head, "the head", with_prefix("head/", tensors))
        model = super()._from_contents(header, tensors, {"encoder": copy.deepcopy(encoder)})
        classes, categories = (from_json(header[x], x) for x in ("classes", "categories"))
        model._set_fitted(encoder, head, classes, categories, tensors["allowed"].numpy())
        return model

    def _set_fitted(
        self,
        encoder: EncoderInUnits,
        head: SegmentationHead,
        classes: np.ndarray,
        categories: np.ndarray,
        allowed: np.ndarray,
    ) -> None:
        """Set the fitted attributes; `allowed` says which classes each category has."""
        self.encoder_, self.head_, self.classes_ = encoder, head, classes
        self._categories, self._allowed = categories, allowed


class _Segmentation(Objective):
    def __init__(
        self, encoder: EncoderInUnits, head: SegmentationHead, classes: np.ndarray
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.classes = encoder, head, classes

    def forward(self, clouds: Tensor, step: Step) -> Tensor:
        """Return the cross-entropy of one batch."""
        scores = self.head(self.encoder.eval().point_features(clouds).float()).flatten(0, 1)
        # A Dataset that draws its points may bring a rare part that the first reading missed.
        parts = torch.from_numpy(positions(np.ravel(step.parts), self.classes)).to(scores.device)
        return step.record("loss", nn.functional.cross_entropy(scores, parts, ignore_index=-1))
