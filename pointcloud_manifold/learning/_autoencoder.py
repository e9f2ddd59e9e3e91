"""The point cloud autoencoder, as a scikit-learn estimator."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.neighbors import NearestNeighbors
from torch import Tensor, nn

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._validation import PathLike, RandomState, as_generator, check_count
from pointcloud_manifold.distances import chamfer
from pointcloud_manifold.learning._estimator import CodeEstimator
from pointcloud_manifold.learning._parameters import keep_arguments
from pointcloud_manifold.learning._units import check_output
from pointcloud_manifold.learning.recipes.initial_weights import starts_as_map
from pointcloud_manifold.learning.recipes.networks import DEFAULT_WIDTHS, NetworkSpec
from pointcloud_manifold.learning.recipes.presets import preset_parameters
from pointcloud_manifold.learning.recipes.reconstruction import Reconstruction
from pointcloud_manifold.learning.sources import CloudSource
from pointcloud_manifold.learning.training.config import DEFAULT_STEPS
from pointcloud_manifold.learning.training.objective import seeded_torch
from pointcloud_manifold.learning.training.run import Run
from pointcloud_manifold.nn import Augmentation

#: A model keeps at most this many training codes, and a sample blends this many neighbours.
_N_KEPT_CODES, _N_BLENDED = 1024, 10


class PointCloudAutoencoder(CodeEstimator):
    r"""Learn codes for point clouds, and optionally make their decoder an isometry.

    Adam minimizes the Chamfer distance between a cloud x and its reconstruction y, weighted
    at first so that the decoded points cover the shape evenly:

    .. math::

        \frac{1}{n} \sum_j \min_i |y_j - x_i|^2
        + \frac{1}{n} \sum_i (1 + e\, c_i) \min_j |y_j - x_i|^2,

    where :math:`c_i` counts the other points of x that have the same nearest point of y as
    :math:`x_i`, and e falls from `evenness` to zero over the first 60% of the steps.

    The data set as a whole is centred and scaled inside, so its units and offset do not matter.
    Single clouds are not: their differences in place, size and orientation are encoded.
    :doc:`/autoencoder` is the guide.

    Parameters
    ----------
    latent_dim : int, default=2
    architecture : str, default="smooth-pointnet"
        A name that :func:`~pointcloud_manifold.nn.make_networks` knows. Only the default has a
        smooth decoder, on which geodesics are much quicker.
    decoder_widths : sequence of int, default=(256, 512)
        Of the hidden layers of the decoder of "smooth-pointnet" or "pointnet".
    encoder, decoder : torch.nn.Module, optional
        Replace either network of `architecture`. They map standardized clouds ``(B, n, D)`` to
        codes ``(B, latent_dim)``, and those to ``(B, m, D)``. Copies of them are trained.
    regularizer : {None, "fisher", "points", "euclidean"}, default=None
        Adds an :class:`~pointcloud_manifold.nn.IsometricRegularizer` under the Fisher metric,
        the paper's estimate of it at the points, or the Euclidean metric.
    regularizer_weight : float, optional
        By default the regularizer's ``default_weight``. At 0 the distortion is only recorded.
    weight_unit : {"spread", "bandwidth"}, default="spread"
        The unit in which the loss measures lengths when `regularizer_weight` is given: the data's
        standard deviation per coordinate, or `bandwidth_`.
    regularizer_options : dict, optional
        The regularizer's ``form``, ``scale_free``, ``mixup`` and ``n_samples``.
    augmentation : pointcloud_manifold.nn.Augmentation, optional
        Turns and scales about the data set's centre, and jitters in the data's units. The target
        is the turned and scaled cloud, with all its points and without the jitter.
    n_points : int, optional
        The size of the clouds in training, and so of a decoded one. Each step draws that many
        points from a cloud of another size. By default the clouds' median size.
    n_turns : int, default=1
        :meth:`transform` returns the maximum of the codes over this many equal turns about
        `up_axis`, which suits shapes that face all ways. Such codes are not for decoding. It has no
        effect on training, so it can be set on a fitted model.
    up_axis : {0, 1, 2}, optional
        By default that of a :class:`~pointcloud_manifold.datasets.CloudSet` or of `augmentation`,
        or else 2.
    warm_start : bool, default=False
        Whether :meth:`fit` trains a fitted or loaded model further, by one more run of `n_steps`.
        That run has no `evenness`, which would set the model back.
    n_init : int, default=1
        The number of runs from different seeds. The one with the lowest `init_losses_` is kept.
    n_steps : int, default=3000
        Optimizer steps, of one batch each, whatever the number of clouds.
    n_epochs : int, optional
        Passes over the clouds in full batches, in place of `n_steps`.
    batch_size : int, default=16
        The number of clouds in a step, on all ranks together.
    learning_rate : float, default=0.002
    schedule : {"linear", "constant"}, default="linear"
        "linear" rises to `learning_rate` for 5% of the steps and then falls to zero.
    betas : (float, float), default=(0.9, 0.99)
    weight_decay : float, default=0
        As in :class:`torch.optim.Adam`.
    evenness : float, default=1
        Larger values spread the points more and blur the shapes more. At 0 the loss is
        :func:`~pointcloud_manifold.distances.chamfer` throughout, as in the paper.
    k : float, default=0.5
        The bandwidth of `latent_space_` and the regularizer, in units of the clouds' mean MED.
    validation_fraction : float, default=0
        The share of the clouds that is held out at random, rounded up.
    validate_every : int, optional
        In steps; by default each epoch. The last step is always validated.
    checkpoint_dir : str or path, optional
        A folder for the run's latest state. The same call of `fit` resumes from it, and
        :meth:`load` opens it as a model.
    checkpoint_every : int, default=500
        In steps. The last step is always saved.
    accelerator : str, default="cpu"
        As in Lightning: "cpu", "cuda", "auto" and others.
    devices : int, list of int or "auto", default=1
        On each machine. With several, every rank runs your whole script.
    num_nodes : int, default=1
    precision : {"32-true", "64-true", "bf16-mixed", "16-mixed"}, default="32-true"
        Of the networks in training. The losses have at least single precision.
    progress_bar : bool, default=True
    logger : Lightning logger or list of them, optional
        Gets the curves while they grow, such as a ``CSVLogger`` or a ``TensorBoardLogger``.
    callbacks : Lightning callback or list of them, optional
        Such as ``EarlyStopping("val_loss")``. :doc:`/training` lists the hooks that are called.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        Seeds all random numbers of a fit, including those of dropout in your own modules.

    Attributes
    ----------
    encoder_ : torch.nn.Module
        Maps clouds ``(..., n, D)`` in the data's units to codes ``(..., latent_dim)``.
    decoder_ : torch.nn.Module
        Maps codes to clouds in the data's units. Both networks are on the CPU, have float32
        weights (float64 for "64-true"), take either precision, and return float64 if the training
        data were float64, else float32.
    bandwidth_ : float
        `k` times the mean MED of the training clouds, or of a random 1,024 of them.
    up_axis_ : int
    latent_dim_, n_points_, ambient_dim_ : int
        The sizes of a code and of a decoded cloud.
    codes_ : ndarray of shape (N, latent_dim), or None in a model saved without them
        The codes of the training clouds, or of a random 1,024 of them.
    loss_curve_ : ndarray, shape (n_steps,)
        The reconstruction loss at each step, as a share of the data's variance per coordinate.
    distortion_curve_ : ndarray of shape (n_steps,), or None without a regularizer
        The regularizer's scale-free distortion at each step.
    validation_curve_, validation_steps_ : ndarray, or None without validation
        The held-out clouds' mean Chamfer distance, in the units of `loss_curve_`, and the number
        of steps that had been taken.
    init_losses_ : ndarray of shape (n_init,), or None after a single run
        Each run's final mean Chamfer distance on the same training clouds, in those units.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data",
    Section 4 and Appendix D.

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> from pointcloud_manifold.learning import PointCloudAutoencoder
    >>> clouds, _ = pcm.datasets.make_shapes(12, 32, random_state=0)
    >>> model = PointCloudAutoencoder(n_steps=20, progress_bar=False, random_state=0)
    >>> codes = model.fit_transform(clouds)
    >>> codes.shape, model.inverse_transform(codes).shape
    ((12, 2), (12, 32, 3))
    >>> bool(model.loss_curve_[-1] < model.loss_curve_[0])
    True
    """

    _FILE_KIND = "saved PointCloudAutoencoder"
    _CURVES = CodeEstimator._CURVES | {
        "distortion": "distortion_curve_",
        "init_losses": "init_losses_",
        "codes": "codes_",
    }
    _EARLIER_SETTINGS: ClassVar[dict[str, Any]] = {"n_init": 1, "architecture": "pointnet"}

    codes_: np.ndarray | None
    distortion_curve_: np.ndarray | None
    init_losses_: np.ndarray | None

    def __init__(
        self,
        latent_dim: int = 2,
        *,
        architecture: str = "smooth-pointnet",
        decoder_widths: Sequence[int] = DEFAULT_WIDTHS,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        regularizer: str | None = None,
        regularizer_weight: float | None = None,
        weight_unit: str = "spread",
        regularizer_options: Mapping[str, Any] | None = None,
        augmentation: Augmentation | None = None,
        n_points: int | None = None,
        n_turns: int = 1,
        up_axis: int | None = None,
        warm_start: bool = False,
        n_init: int = 1,
        n_steps: int = DEFAULT_STEPS,
        n_epochs: int | None = None,
        batch_size: int = 16,
        learning_rate: float = 2e-3,
        schedule: str = "linear",
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        evenness: float = 1.0,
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

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        """Return an estimator with the settings of one of the paper's experiments.

        Parameters
        ----------
        name : str
            "synthetic-geodesics" or "synthetic-clusters" (Appendix D.2); "fcnet", "foldingnet",
            "pointcapsnet" or "dgcnn-fcnet" (Appendix D.3).
        **overrides
            Parameters to change. `regularizer` is "points", with the paper's form and weight, which
            "euclidean" also has; both set ``weight_unit="bandwidth"``. "fisher" comes with this
            library's defaults.

        Returns
        -------
        PointCloudAutoencoder

        Examples
        --------
        >>> from pointcloud_manifold.learning import PointCloudAutoencoder
        >>> model = PointCloudAutoencoder.from_preset("fcnet", n_epochs=50)
        >>> model.latent_dim, model.regularizer, model.learning_rate
        (512, 'points', 0.0001)
        """
        return cls(**preset_parameters(name, overrides))

    def fit(
        self,
        clouds: Any,
        y: Any = None,
        *,
        validation_clouds: Any = None,
    ) -> Self:
        """Train the networks on `clouds`. If that fails, the estimator stays as it was.

        Parameters
        ----------
        clouds : array-like of shape (n_clouds, n_points, D), list, Dataset or DataLoader
            The whole data set, on every rank. Clouds may differ in size, and a memory map or an
            HDF5 array is read batch by batch: see :doc:`/training`.
        y : ignored
        validation_clouds : optional
            Other clouds, of any of those kinds, in place of a `validation_fraction`.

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

        Examples
        --------
        >>> import numpy as np
        >>> from pointcloud_manifold.learning import PointCloudAutoencoder
        >>> clouds = np.random.default_rng(0).random((8, 20, 3))
        >>> model = PointCloudAutoencoder(n_steps=4, validate_every=2, progress_bar=False)
        >>> model.fit(clouds[:6], validation_clouds=clouds[6:]).validation_steps_.tolist()
        [2, 4]
        """
        return self._fit(clouds, validation_clouds)

    def transform(self, clouds: Any) -> np.ndarray:
        """Encode clouds.

        Parameters
        ----------
        clouds : array-like of shape (..., n, D), or any other kind that :meth:`fit` takes
            Each is encoded with all its points, however many.

        Returns
        -------
        ndarray, shape (..., latent_dim)

        Examples
        --------
        >>> import numpy as np
        >>> from pointcloud_manifold.learning import PointCloudAutoencoder
        >>> clouds = np.random.default_rng(0).random((8, 20, 3))
        >>> model = PointCloudAutoencoder(n_steps=2, progress_bar=False).fit(clouds)
        >>> model.transform(clouds[0, :15]).shape
        (2,)
        """
        return self._encode(clouds)

    def inverse_transform(self, codes: Tensor | ArrayLike) -> np.ndarray:
        """Decode codes.

        Parameters
        ----------
        codes : array-like, shape (..., latent_dim)

        Returns
        -------
        ndarray, shape (..., n_points, D)
            In the units of the training clouds.

        Examples
        --------
        >>> import numpy as np
        >>> from pointcloud_manifold.learning import PointCloudAutoencoder
        >>> clouds = np.random.default_rng(0).random((8, 20, 3))
        >>> model = PointCloudAutoencoder(n_steps=2, progress_bar=False).fit(clouds)
        >>> line = np.linspace(*model.transform(clouds[:2]), 5)
        >>> model.inverse_transform(line).shape
        (5, 20, 3)
        """
        return self._decode(codes)

    def sample(
        self, n_samples: int = 1, *, like: Any = None, random_state: RandomState = None
    ) -> np.ndarray:
        """Generate new shapes.

        Each is decoded from the Gaussian that has the mean and covariance of a random one of
        `codes_` and its nine nearest neighbours. So samples follow the data, even where those lie
        along curves, and do not fall into the gaps between classes.

        Parameters
        ----------
        n_samples : int, default=1
        like : clouds of any kind that :meth:`fit` takes, optional
            Use their codes in place of `codes_`: the clouds of one class, for example.
        random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

        Returns
        -------
        ndarray, shape (n_samples, n_points, D)

        Examples
        --------
        >>> import numpy as np
        >>> from pointcloud_manifold.learning import PointCloudAutoencoder
        >>> clouds = np.random.default_rng(0).random((8, 20, 3))
        >>> model = PointCloudAutoencoder(n_steps=2, progress_bar=False).fit(clouds)
        >>> model.sample(5, random_state=0).shape
        (5, 20, 3)
        """
        self._check_has_decoder()
        n_samples, rng = check_count(n_samples, "n_samples"), as_generator(random_state)
        check_size(n_samples * self.n_points_ * self.ambient_dim_, "coordinates in the samples")
        codes = self.codes_
        if like is not None:
            codes = self._map_clouds(CloudSource.data_set(like, "like"), self.encoder_)
        if codes is None:
            raise ValueError("this model was saved without codes_: give its clouds as like")
        search = NearestNeighbors(n_neighbors=min(_N_BLENDED, len(codes))).fit(codes)
        near = codes[search.kneighbors(rng.choice(codes, n_samples), return_distance=False)]
        means = near.mean(1, keepdims=True)
        weights = rng.standard_normal((n_samples, 1, near.shape[1])) / math.sqrt(near.shape[1])
        # A user's decoder may draw its points.
        with seeded_torch(int(rng.integers(2**63)), self.decoder_.units.centre.device):
            return self._decode((means + weights @ (near - means))[:, 0])

    def score(self, clouds: Any, y: Any = None) -> float:
        """Return minus the mean Chamfer distance between clouds and their reconstructions.

        Parameters
        ----------
        clouds : array-like of shape (n_clouds, n, D), or any other kind that :meth:`fit` takes
        y : ignored

        Returns
        -------
        float
            In the data's units, squared. Higher is better.

        Examples
        --------
        >>> import numpy as np
        >>> from pointcloud_manifold.learning import PointCloudAutoencoder
        >>> clouds = np.random.default_rng(0).random((8, 20, 3))
        >>> model = PointCloudAutoencoder(n_steps=2, progress_bar=False).fit(clouds)
        >>> model.score(clouds + 5) < model.score(clouds) < 0
        True
        """

        def errors(batch: Tensor) -> Tensor:
            return chamfer(self._decode(check_output(self.encoder_(batch), "clouds")), batch.cpu())

        self._check_has_decoder()
        source = CloudSource.data_set(clouds, "clouds")
        return -float(self._map_clouds(source, errors).mean(dtype=float))

    def _start(self, run: Run) -> Reconstruction:
        spec = NetworkSpec.of(run.settings, *run.clouds.shape[1:])
        networks = self._start_networks(spec, run)
        scale = float(self.encoder_.units.scale)
        settings = run.settings | {"evenness": 0.0} if run.is_warm else run.settings
        loss = Reconstruction(networks, settings, scale, self.bandwidth_, run.fabric.world_size)
        is_new = not run.is_warm and "encoder" not in spec.own
        if is_new and starts_as_map(loss.encoder, len(run.clouds)):
            # The gradients of an untrained decoder would scramble that map.
            loss.held_back += loss.encoder.parameters()
        return loss

    def _finish(self, run: Run) -> None:
        clouds = run.sample[:: math.ceil(len(run.sample) / _N_KEPT_CODES)]
        device = self.encoder_.units.centre.device
        with seeded_torch(run.seed, device):  # A user's encoder may draw its codes.
            codes = [self.encoder_(batch.to(device)) for batch in clouds.split(run.batch_size)]
        self.codes_ = torch.cat(codes).cpu().numpy()
