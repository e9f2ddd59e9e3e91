"""The Wasserstein embedding, as a scikit-learn transformer."""

import copy
from collections.abc import Mapping, Sequence, Sized
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pointcloud_manifold._validation import (
    PathLike,
    RandomState,
    as_shaped,
    as_tensor,
    check_choice,
    check_flag,
    check_not_negative,
    check_positive,
    flatten_batches,
)
from pointcloud_manifold.distances import slicing_directions
from pointcloud_manifold.fisher.matching import match_rows
from pointcloud_manifold.learning._estimator import CodeEstimator
from pointcloud_manifold.learning._parameters import keep_arguments
from pointcloud_manifold.learning._units import check_output
from pointcloud_manifold.learning.recipes.contrast import Contrast, default_views, earlier_views
from pointcloud_manifold.learning.recipes.embedding_networks import EmbeddingSpec, ProjectionHead
from pointcloud_manifold.learning.recipes.networks import load_weights
from pointcloud_manifold.learning.tensor_file import with_prefix
from pointcloud_manifold.learning.training.config import DEFAULT_STEPS
from pointcloud_manifold.learning.training.run import Run
from pointcloud_manifold.nn import Augmentation, ContrastiveLoss
from pointcloud_manifold.nn.losses.contrastive import code_features
from pointcloud_manifold.ops.layers.pooling import max_over_rows
from pointcloud_manifold.ops.runtime.chunks import map_chunks


class WassersteinEmbedding(CodeEstimator):
    """Embed point clouds as small sets of atoms, by contrastive learning.

    An encoder maps a cloud to a code, and a projection head maps that to atoms of `ground_dim`
    entries. Adam minimizes a :class:`~pointcloud_manifold.nn.ContrastiveLoss` over the sliced
    Wasserstein distances between the atoms of two random views of each cloud. Use the codes to
    classify and retrieve shapes; :meth:`project` gives the atoms.

    The data set as a whole is centred and scaled inside. The views stretch about its centre, so
    centre each cloud first. :doc:`/wasserstein` is the guide.

    Parameters
    ----------
    latent_dim : int, default=256
        The length of a code.
    metric : {"sw2", "l2", "cosine"}, default="sw2"
    ground_dim : int, default=2
        The dimension of the atoms, a divisor of `latent_dim`.
    n_projections : int, default=32
        Directions of "sw2": new ones at each step, and fixed ones in `directions_`.
    temperature : float, optional
        As for the loss.
    supervised : bool, default=False
        Whether :meth:`fit` uses its labels, to pull the codes of each class together.
    augmentation : pointcloud_manifold.nn.Augmentation, optional
        Makes the views, in the data's units. By default it jitters by 0.01 of the clouds' mean
        radius. Unless there is a decoder, it also stretches each axis by 0.55 to 1.45 and, for the
        "mlp" encoder, keeps a third of the points. Stretch less if proportions tell classes apart.
    projection_head : bool, default=True
        Whether a network with one hidden layer lies between the codes and the loss. Without it, as
        in the paper, the codes' own entries are the atoms.
    architecture : {"mlp", "foldingnet"}, default="mlp"
        :class:`~pointcloud_manifold.nn.SharedMLPEncoder` or
        :class:`~pointcloud_manifold.nn.FoldingNetEncoder`.
    reconstruction_weight : float, default=0
        A weight w up to 1. If positive, a :class:`~pointcloud_manifold.nn.FoldingNetDecoder`
        learns to decode a view to its cloud as given. The loss is then 1 - w times the contrastive
        one plus w times their Chamfer distance, in units of the mean radius. The paper has 0.8.
    decoder_widths : sequence of int, default=(512, 512)
        Of that decoder.
    encoder, decoder : torch.nn.Module, optional
        Replace either network, as for :class:`PointCloudAutoencoder`.
    batch_size : int, default=64
        The number of clouds in a step, on all ranks together. Each has two views. At least 2.
    learning_rate : float, default=0.005
    n_turns : int, default=1
        :meth:`encode` and :meth:`transform` take the maximum of the codes over this many equal
        turns about `up_axis`, which suits shapes that face all ways. It has no effect on training.
    n_points, up_axis, warm_start, n_steps, n_epochs, schedule, betas, weight_decay, k
        As for :class:`PointCloudAutoencoder`.
    validation_fraction, validate_every, checkpoint_dir, checkpoint_every
        Likewise.
    accelerator, devices, num_nodes, precision, progress_bar, logger, callbacks, random_state
        Likewise.

    Attributes
    ----------
    encoder_ : torch.nn.Module
        Maps clouds ``(..., n, D)`` in the data's units to codes ``(..., latent_dim)``.
    decoder_ : torch.nn.Module or None
        Maps codes to clouds in the data's units.
    head_ : torch.nn.Module or None
        The projection head.
    metric_ : str
    directions_ : ndarray of shape (n_projections, ground_dim), or None unless "sw2"
        Fixed directions on which to compare atoms.
    bandwidth_ : float, or None without a decoder
    latent_dim_, ground_dim_, up_axis_, ambient_dim_, n_points_ : int
        The last is the size of a decoded cloud, and 0 without a decoder.
    loss_curve_ : ndarray, shape (n_steps,)
    chamfer_curve_ : ndarray of shape (n_steps,), or None without a decoder
    validation_curve_, validation_steps_ : ndarray, or None without validation
        The held-out clouds' loss on fixed views, and the number of steps that had been taken.

    References
    ----------
    Katageri et al., "Metric Learning for 3D Point Clouds Using Optimal Transport", Appendix A.

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> from pointcloud_manifold.learning import WassersteinEmbedding
    >>> clouds, labels = pcm.datasets.make_shapes(12, 32, random_state=0)
    >>> model = WassersteinEmbedding(16, supervised=True, n_steps=5, progress_bar=False)
    >>> model.fit(clouds, labels).transform(clouds).shape
    (12, 16)
    """

    _FILE_KIND = "saved WassersteinEmbedding"
    _SPEC = EmbeddingSpec
    _CURVES = CodeEstimator._CURVES | {"chamfer": "chamfer_curve_"}
    _EARLIER_SETTINGS: ClassVar[dict[str, Any]] = {
        "projection_head": False,
        "earlier_views": True,
        "batch_size": 32,
    }

    chamfer_curve_: np.ndarray | None

    def __init__(
        self,
        latent_dim: int = 256,
        *,
        metric: str = "sw2",
        ground_dim: int = 2,
        n_projections: int = 32,
        temperature: float | None = None,
        supervised: bool = False,
        augmentation: Augmentation | None = None,
        projection_head: bool = True,
        architecture: str = "mlp",
        reconstruction_weight: float = 0.0,
        decoder_widths: Sequence[int] = (512, 512),
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        n_points: int | None = None,
        n_turns: int = 1,
        up_axis: int | None = None,
        warm_start: bool = False,
        n_steps: int = DEFAULT_STEPS,
        n_epochs: int | None = None,
        batch_size: int = 64,
        learning_rate: float = 5e-3,
        schedule: str = "linear",
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        k: float = 0.5,
        validation_fraction: float = 0.0,
        validate_every: int | None = None,
        checkpoint_dir: PathLike | None = None,
        checkpoint_every: int = 500,
        accelerator: str = "cpu",
        devices: int | Sequence[int] | str = 1,
        num_nodes: int = 1,
        precision: str = "32-true",
        progress_bar: bool = True,
        logger: Any = None,
        callbacks: Any = None,
        random_state: RandomState = None,
    ) -> None:
        keep_arguments(self, locals())

    def fit(
        self,
        clouds: Any,
        y: Any = None,
        *,
        validation_clouds: Any = None,
        validation_labels: Any = None,
    ) -> Self:
        """Train the networks on `clouds`. If that fails, the estimator stays as it was.

        Parameters
        ----------
        clouds : array-like of shape (n_clouds, n_points, D), list, Dataset or DataLoader
            The whole data set, on every rank. Clouds may differ in size, and a memory map or an
            HDF5 array is read batch by batch: see :doc:`/training`.
        y : array-like of shape (n_clouds,), optional
            Whole numbers or text. Used only if `supervised`. By default, the labels in the items
            of a Dataset.
        validation_clouds : optional
            Other clouds, of any of those kinds, in place of a `validation_fraction`.
        validation_labels : array-like of shape (n_others,), optional
            Their `y`.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a cloud holds a no-data point, such as -9999, far from all its other points,
            or seems to be in other units than the rest.
        FloatingPointError
            If training diverges.
        """
        labels = (y, validation_labels) if check_flag(self.supervised, "supervised") else None
        return self._fit(clouds, validation_clouds, labels)

    def transform(self, clouds: Any) -> np.ndarray:
        """Return features to classify, or to compare by their Euclidean distance.

        Parameters
        ----------
        clouds : array-like of shape (..., n, D), or any other kind that :meth:`fit` takes
            Each is encoded with all its points, however many.

        Returns
        -------
        ndarray, shape (..., n_features)
            The codes. Without a projection head, features whose Euclidean distance is the `metric`
            between the codes: for "sw2", their atoms'
            :func:`~pointcloud_manifold.distances.sliced_features` on `directions_`.
        """
        codes = self._encode(clouds)
        if self.head_ is not None:
            return codes
        batch, (rows,) = flatten_batches(codes=(torch.from_numpy(codes), 1))
        directions = None if self.directions_ is None else torch.tensor(self.directions_)
        features = code_features(rows, self.metric_, directions)
        return features.reshape(*batch, features.shape[1]).numpy()

    def project(self, clouds: Any) -> np.ndarray:
        """Return what the loss compares. Reshaped to ``(..., -1, ground_dim)``, it is the atoms.

        Parameters
        ----------
        clouds : array-like, shape (..., n, D)
            They are taken as they lie, whatever `n_turns` is.

        Returns
        -------
        ndarray, shape (..., latent_dim)
            The projection head's outputs, or the codes if there is no head.

        Examples
        --------
        >>> import numpy as np
        >>> import pointcloud_manifold as pcm
        >>> from pointcloud_manifold.learning import WassersteinEmbedding
        >>> clouds = np.random.default_rng(0).random((8, 20, 3))
        >>> model = WassersteinEmbedding(16, n_steps=2, progress_bar=False).fit(clouds)
        >>> atoms = model.project(clouds).reshape(8, -1, 2)
        >>> pcm.distances.pairwise_sliced_wasserstein(atoms, directions=model.directions_).shape
        torch.Size([8, 8])
        """

        def project(chunk: Tensor) -> Tensor:
            codes = self.encoder_(chunk)
            if self.head_ is None:
                return codes
            return self.head_(codes.to(self.head_.hidden.weight)).to(codes)

        check_is_fitted(self)
        return self._map_clouds(clouds, project)

    def encode(self, clouds: Any) -> np.ndarray:
        """Return the codes of clouds.

        Parameters
        ----------
        clouds : array-like, shape (..., n, D)

        Returns
        -------
        ndarray, shape (..., latent_dim)
        """
        return self._encode(clouds)

    def decode(self, codes: Tensor | ArrayLike) -> np.ndarray:
        """Return the clouds of codes, if a decoder was trained.

        Parameters
        ----------
        codes : array-like, shape (..., latent_dim)

        Returns
        -------
        ndarray, shape (..., n_points, D)
        """
        return self._decode(codes)

    def critical_points(self, clouds: Any) -> np.ndarray:
        """Count the entries of its cloud's code for which each point gives the maximum.

        Points with a positive count are critical: they alone have the same code as the whole cloud.
        The encoder needs a method ``point_features``, as that of "mlp" has.

        Parameters
        ----------
        clouds : array-like, shape (..., n, D)

        Returns
        -------
        ndarray of int64, shape (..., n)

        Examples
        --------
        >>> import numpy as np
        >>> from pointcloud_manifold.learning import WassersteinEmbedding
        >>> clouds = np.random.default_rng(0).random((8, 20, 3))
        >>> model = WassersteinEmbedding(16, n_steps=2, progress_bar=False).fit(clouds)
        >>> critical = clouds[0][model.critical_points(clouds[0]) > 0]
        >>> np.allclose(model.encode(critical), model.encode(clouds[0]), atol=1e-4)
        True
        """

        def count(chunk: Tensor) -> Tensor:
            _, winners = max_over_rows(check_output(self.encoder_.point_features(chunk), "clouds"))
            counts = winners.new_zeros(chunk.shape[:2])
            return counts.scatter_add_(1, winners, torch.ones_like(winners))

        return self._map_clouds(clouds, count)

    def interpolate(
        self,
        start: Tensor | ArrayLike,
        end: Tensor | ArrayLike,
        times: Tensor | ArrayLike,
        method: str = "straight",
    ) -> np.ndarray:
        """Return the codes along a path between two codes.

        Parameters
        ----------
        start, end : array-like, shape (..., latent_dim)
            Codes, from :meth:`encode`. Their batch axes broadcast.
        times : array-like, shape (T,)
            From 0, which gives `start`, to 1.
        method : {"straight", "barycentric", "fisher"}, default="straight"
            "straight" is the paper's weighted sum. "barycentric" cuts the codes themselves into
            atoms, as the loss does without a projection head. It moves these along their optimal
            assignment, and lists them in the order that is nearest to the straight path's.
            "fisher" is the geodesic of `latent_space_`, which needs a decoder.

        Returns
        -------
        ndarray, shape (..., T, latent_dim)

        Examples
        --------
        >>> import numpy as np
        >>> from pointcloud_manifold.learning import WassersteinEmbedding
        >>> clouds = np.random.default_rng(0).random((8, 20, 3))
        >>> model = WassersteinEmbedding(16, n_steps=2, progress_bar=False).fit(clouds)
        >>> start, end = model.encode(clouds[:2])
        >>> path = model.interpolate(start, end, [0, 0.5, 1], "barycentric")
        >>> path.shape, np.allclose(path[-1], end)
        ((3, 16), True)
        """
        check_is_fitted(self)
        check_choice(method, "method", ("straight", "barycentric", "fisher"))
        batch, ends = flatten_batches(
            start=(as_shaped(start, "start", (self.latent_dim_,)), 1),
            end=(as_shaped(end, "end", (self.latent_dim_,)), 1),
        )
        a, b = (codes.detach().cpu().numpy() for codes in ends)
        t = as_tensor(times, "times").detach().cpu().numpy().astype(a.dtype)
        if t.ndim != 1 or ((t < 0) | (t > 1)).any():
            raise ValueError(f"times must be a list of numbers from 0 to 1, got {t!r:.80}")
        path = (1 - t[:, None]) * a[:, None] + t[:, None] * b[:, None]
        if method == "barycentric":
            for codes, first, last in zip(path, a, b, strict=True):
                codes[:] = _barycentric_path(first, last, t, self.ground_dim_)
        if method == "fisher" and path.size:
            path[:] = np.asarray(self.latent_space_.metric.geodesic(a, end_point=b)(t))
        return path.reshape(*batch, *path.shape[1:])

    def _start(self, run: Run) -> Contrast:
        check_positive(self.k, "k")
        if (weight := check_not_negative(self.reconstruction_weight, "reconstruction_weight")) > 1:
            raise ValueError(f"reconstruction_weight must be at most 1, got {weight:g}")
        _, n_points, dim = run.clouds.shape
        spec = EmbeddingSpec.of(run.settings, n_points if weight else 0, dim)
        loss = ContrastiveLoss(
            self.metric,
            self.temperature,
            ground_dim=self.ground_dim,
            n_projections=self.n_projections,
        )
        loss.check_length(spec.latent_dim, "latent_dim")
        _check_batches(run.config.batch_size, run.training, run.held)
        encoder, decoder = self._start_networks(spec, run)
        head = None
        if check_flag(self.projection_head, "projection_head"):
            head = copy.deepcopy(self.head_) if run.is_warm else None
            head = head or ProjectionHead(spec.latent_dim, run.config.dtype, run.generator)
            head.to("cpu", run.config.dtype)
        directions = slicing_directions(loss.n_projections, loss.ground_dim, run.seed)
        self._set_comparison(head, loss.metric, loss.ground_dim, directions)
        scale, radius = float(self.encoder_.units.scale), _mean_radius(run.sample)
        views = default_views(radius, encoder, has_decoder=weight > 0)
        if run.settings.get("earlier_views"):
            views = earlier_views(radius, dim, self.up_axis_)
        networks = encoder, decoder, head or nn.Identity()
        views = self.augmentation or views
        return Contrast(networks, loss, weight, views, scale, radius, run.labels)

    def _set_comparison(
        self, head: ProjectionHead | None, metric: str, ground_dim: int, directions: Any
    ) -> Self:
        self.head_, self.metric_, self.ground_dim_ = head, metric, ground_dim
        self.directions_ = directions.numpy() if metric == "sw2" else None
        if metric == "sw2" and head is None:
            self._n_features_out = self.latent_dim_ // ground_dim * len(directions)
        return self

    def _weights(self) -> dict[str, Tensor]:
        head = {} if self.head_ is None else self.head_.state_dict(prefix="head/")
        return super()._weights() | head

    def _contents(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        header, tensors = super()._contents()
        if self.directions_ is not None:
            tensors["directions"] = torch.tensor(self.directions_)
        return header | {"metric": self.metric_, "ground_dim": self.ground_dim_}, tensors

    @classmethod
    def _from_contents(
        cls, header: dict[str, Any], tensors: dict[str, Tensor], modules: Mapping[str, Any]
    ) -> Self:
        model = super()._from_contents(header, tensors, modules)
        head = None
        if state := with_prefix("head/", tensors):
            head = ProjectionHead(model.latent_dim_, torch.float32, torch.Generator()).eval()
            load_weights(head, "the projection head", state)
        directions = tensors.get("directions")
        return model._set_comparison(head, header["metric"], header["ground_dim"], directions)


def _check_batches(batch_size: int, clouds: Sized, held: Sized | None) -> None:
    """Refuse a run in which a cloud would be alone in its batch, with none to tell it from."""
    if min(batch_size, len(clouds)) < 2:
        raise ValueError(
            "batch_size and the number of training clouds must be at least 2, to have "
            f"clouds to tell apart, got {batch_size} and {len(clouds)}"
        )
    if held is not None and len(held) < 2:
        raise ValueError(
            "validation_clouds or validation_fraction must hold out at least 2 clouds, to "
            "have clouds to tell apart, got 1"
        )


def _mean_radius(clouds: Tensor) -> float:
    """Return the mean, over clouds ``(N, n, D)``, of the largest distance from their centroid."""
    radii = map_chunks(
        lambda part: (part - part.double().mean(1, keepdim=True)).norm(dim=2).amax(1),
        clouds,
        entries_each=clouds[0].numel(),
    )
    return float(radii.mean())


def _barycentric_path(
    start: np.ndarray, end: np.ndarray, times: np.ndarray, ground_dim: int
) -> np.ndarray:
    """Return the W2 barycenters ``(T, latent_dim)`` of the atoms of two codes.

    A barycenter is a set, but a decoder reads atoms in order. So each lists its atoms in the order
    that is nearest to the straight line's at that time. At the ends, those are the given orders.
    """
    if len(start) % ground_dim:
        raise ValueError(f"latent_dim must be a multiple of {ground_dim=}, got {len(start)}")
    a, b, frame = start.reshape(-1, ground_dim), end.reshape(-1, ground_dim), np.eye(ground_dim)
    rows_of_a, rows_of_b = match_rows(a, b, frame)
    path = np.empty((len(times), *a.shape), a.dtype)
    for atoms, t in zip(path, times, strict=True):
        barycenter = (1 - t) * a[rows_of_a] + t * b[rows_of_b]
        rows, places = match_rows(barycenter, (1 - t) * a + t * b, frame)
        atoms[places] = barycenter[rows]
    return path.reshape(len(times), len(start))
