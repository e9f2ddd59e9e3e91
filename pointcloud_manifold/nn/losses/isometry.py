"""The isometric regularizer."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import (
    RandomState,
    as_generator,
    as_tensor,
    check_choice,
    check_count,
    check_flag,
    check_positive,
)
from pointcloud_manifold.decoders.jacobian import Function
from pointcloud_manifold.decoders.training_decoder import push_forward, unwrapped
from pointcloud_manifold.fisher.form import EuclideanForm, FisherForm
from pointcloud_manifold.nn.losses.batch_statistics import batch_statistics
from pointcloud_manifold.nn.ranks import Ranks
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.scaling import safe_unit

#: Up to this many latent dimensions, all of G costs little more than a probe and has no noise.
_MAX_DIM_OF_FULL = 4
#: Beyond them, the full form decodes at most this many directions, batch times latent size.
_MAX_DIRECTIONS = 2**14
#: Without a graph, the decoder's activations need only be held for so many.
_DIRECTIONS_AT_ONCE = 64
#: Fewer samples would say little about the scale c.
_MIN_SAMPLES = 8
_MAX_SAMPLES = 2**20
#: In a bandwidth of more than this many times the clouds, the metric's gradient would overflow.
_MAX_BANDWIDTH = 1e15


class IsometricRegularizer(nn.Module):
    r"""A loss that is zero when a decoder keeps angles, and lengths up to one scale.

    Let :math:`G(z) = J^\top H J` be the metric H of clouds, pulled back to the m latent
    dimensions, and c the mean of its eigenvalues over the batch. The forms are

    .. math::

        \text{full: } \frac{E_z \|G - c I\|_F^2}{m c^2}, \qquad
        \text{probe: } \frac{E_{z,v} (v^\top G v - c\, v^\top v)^2}{m (m + 2) c^2}, \qquad
        \text{relaxed: } \frac{m\, E_z \operatorname{tr} G^2}{(E_z \operatorname{tr} G)^2} - 1,

    with one standard normal probe v for each code. The relaxed distortion equals the full form,
    but beyond four dimensions it is estimated from :math:`G v`, without forming G.

    The decoder runs in evaluation mode and without autocast, and is left as it was. Batch
    normalization that is being trained uses the statistics of the batch's codes.

    Parameters
    ----------
    bandwidth : float
        In the units of the decoded clouds: see :func:`~pointcloud_manifold.fisher.med_bandwidth`.
        The Euclidean metric needs it only for `default_weight`.
    metric : {"fisher", "euclidean"}, default="fisher"
    quadrature : {"integral", "points"}, default="integral"
        The Fisher integral, or the paper's sum over the cloud's own points.
    form : {"auto", "full", "probe", "relaxed"}, default="auto"
        The default is "full" for up to four latent dimensions and "probe" for more.
    scale_free : bool, default=True
        If false, only the numerators above: the paper's Equations 9 and 10, which an encoder can
        lower by merely inflating its codes.
    mixup : float or None, default=0.2
        Each z is drawn on the line through two codes, up to this share of their distance beyond
        either. With None, the z are the codes themselves.
    n_samples : int, optional
        The number of z to draw. By default the codes are paired off, which gives half the batch's
        size, but at least 8 are drawn. More, up to 1,048,576, cost more time, and make the
        gradient less noisy.
    synchronize : bool, default=True
        Under ``torch.distributed``, treat the batches of all ranks as one. All ranks must then
        make each call. Calls in evaluation mode or without gradients always stand alone.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        Decides the mixing and the probes.

    Attributes
    ----------
    distortion : Tensor or None
        The scale-free value of the last call, without its graph.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Section 4.

    Lee, Yoon, Son and Park, "Regularized Autoencoders for Isometric Representation Learning".

    Examples
    --------
    A decoder that moves one point twice as fast along one axis has G proportional to diag(4, 1):

    >>> import torch
    >>> from pointcloud_manifold.nn import IsometricRegularizer
    >>> regularizer = IsometricRegularizer(bandwidth=0.1)
    >>> loss = regularizer(lambda z: (z * torch.tensor([2.0, 1.0]))[:, None], torch.rand(8, 2))
    >>> print(f"{loss:.2f} {regularizer.condition_number:.1f}")
    0.36 4.0
    """

    def __init__(
        self,
        bandwidth: float | None = None,
        *,
        metric: str = "fisher",
        quadrature: str = "integral",
        form: str = "auto",
        scale_free: bool = True,
        mixup: float | None = 0.2,
        n_samples: int | None = None,
        synchronize: bool = True,
        random_state: RandomState = None,
    ) -> None:
        super().__init__()
        self.metric = check_choice(metric, "metric", ("fisher", "euclidean"))
        self.quadrature = check_choice(quadrature, "quadrature", ("integral", "points"))
        self.form = check_choice(form, "form", ("auto", "full", "probe", "relaxed"))
        if isinstance(bandwidth, Tensor | np.ndarray) and bandwidth.ndim == 0:
            bandwidth = bandwidth.item()
        unneeded = bandwidth is None and metric == "euclidean"
        self.bandwidth = None if unneeded else check_positive(bandwidth, "bandwidth")
        if mixup is not None and not (isinstance(mixup, numbers.Real) and 0 <= mixup < np.inf):
            raise ValueError(f"mixup must be None or a finite number from 0 up, got {mixup!r}")
        if form == "relaxed" and not scale_free:
            raise ValueError("form='relaxed' is a ratio, so it needs scale_free=True")
        if n_samples is not None and mixup is None:
            raise ValueError("n_samples needs mixup: without it, the samples are the codes")
        if n_samples is not None:
            n_samples = check_count(n_samples, "n_samples", 2, _MAX_SAMPLES)
        self.n_samples = n_samples
        self.scale_free, self.mixup = check_flag(scale_free, "scale_free"), mixup
        self.synchronize = check_flag(synchronize, "synchronize")
        self.distortion: Tensor | None = None
        self._matrices: Tensor | None = None
        self._generator = as_generator(random_state)

    def default_weight(self, latent_dim: int) -> float:
        r"""Return the weight to use beside :func:`~pointcloud_manifold.distances.chamfer`.

        It is :math:`10 \sigma^2`. The full and relaxed forms grow with the latent size m, so theirs
        is at most :math:`50 \sigma^2 / m`.
        """
        dim = check_count(latent_dim, "latent_dim")
        if self.bandwidth is None or not self.scale_free:
            raise ValueError(
                "only a scale-free regularizer with a bandwidth has a default weight: give one"
            )
        weight = 10 if self.form in ("auto", "probe") else min(10, 50 / dim)
        return weight * (self.bandwidth * self.bandwidth)

    @property
    def condition_number(self) -> Tensor | None:
        """The median condition number of G in the last call, if that call formed G.

        That of a singular G is infinite.
        """
        if self._matrices is None:
            return None
        values = torch.linalg.eigvalsh(self._matrices.cpu())
        return torch.where(values[:, 0] > 0, values[:, -1] / values[:, 0], torch.inf).median()

    def forward(self, decoder: Function, codes: Tensor, random_state: RandomState = None) -> Tensor:
        """Return the loss, a scalar with the codes' device and at least single precision.

        Parameters
        ----------
        decoder : torch module or function
            Maps codes ``(B, m)`` to clouds ``(B, n, D)``.
        codes : Tensor, shape (B, m)
            Those of the batch. Gradients reach the encoder through them.
        random_state : int or numpy.random.Generator, optional
            Decides this call's draws, in place of the module's own stream.
        """
        return self._loss(unwrapped(decoder), codes, random_state)

    def extra_repr(self) -> str:
        """Return the settings."""
        names = ("bandwidth", "metric", "quadrature", "form", "scale_free", "mixup", "n_samples")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    @dispatch.uncompiled
    def _loss(self, decoder: Function, codes: Tensor, random_state: RandomState) -> Tensor:
        if torch.is_inference_mode_enabled():  # It has no derivatives of any kind.
            with torch.inference_mode(False), torch.no_grad():
                return self._loss(decoder, as_tensor(codes, "codes").clone(), random_state)
        codes = as_tensor(codes, "codes")
        if codes.ndim != 2 or codes.numel() == 0:
            raise ValueError(
                f"codes must have shape (batch, latent_dim), not empty, got {tuple(codes.shape)}"
            )
        dim = codes.shape[1]
        source = self._generator if random_state is None else as_generator(random_state)
        together = self.synchronize and self.training and torch.is_grad_enabled()
        ranks = Ranks(codes, int(source.integers(2**62)), together)
        generator = np.random.default_rng(ranks.seed)
        if self.mixup is None:
            samples, count, rows = codes, ranks.size, ranks.rows
        else:
            count = max(self.n_samples or max(_MIN_SAMPLES, (ranks.size + 1) // 2), ranks.count)
            rows = ranks.share(count)
            samples = _mix(ranks.join(codes), count, self.mixup, generator)[rows]
        full = self.form == "full" or (self.form != "probe" and dim <= _MAX_DIM_OF_FULL)

        # Each form compares something that is linear in G with its value for the identity.
        with dispatch.no_autocast(), batch_statistics(decoder, codes, together):
            if full:
                found = self._full(decoder, samples)
                plain = torch.eye(dim).to(found).expand_as(found)
                products, size = torch.stack([(found * plain).sum(), plain.sum()]), dim
            else:
                draws = generator.standard_normal((count, dim))[rows]
                plain = torch.from_numpy(draws).to(codes)
                found = self._probe(decoder, samples, plain)
                plain = plain.to(found)
                if self.form == "relaxed":
                    products, size = torch.stack([(found * plain).sum(), (plain**2).sum()]), dim
                else:
                    plain = plain.square().sum(1)
                    products, size = torch.stack([found.sum(), plain.sum()]), dim * (dim + 2)
        scale = torch.div(*ranks.sum(products))
        # A constant decoder has no scale. Its errors are zero, and so is its loss.
        errors, unit = found - scale * plain, torch.where(scale == 0, 1, scale)
        distortion = ranks.sum((errors / unit).square().sum()) / (count * size)
        self.distortion = distortion.detach().to(codes.dtype)
        self._matrices = found.detach() if full else None
        loss = distortion if self.scale_free else ranks.sum(errors.square().sum()) / count
        if not (loss := loss.to(codes.dtype)).isfinite():
            raise ValueError(
                f"decoder must have a metric whose loss fits in {codes.dtype}, got eigenvalues of "
                f"about {scale.item():.3g}: change the units of the clouds or of the codes"
            )
        return loss

    def _full(self, decoder: Function, codes: Tensor) -> Tensor:
        """Return G, of shape ``(B, m, m)``."""
        n_codes, dim = codes.shape
        if dim > _MAX_DIM_OF_FULL and n_codes * dim > _MAX_DIRECTIONS:
            raise ValueError(
                f"form='full' would decode {n_codes} x {dim} directions, expected at most "
                f"{_MAX_DIRECTIONS:,}: use form='probe' or 'relaxed'"
            )
        rows, axes = codes.repeat_interleave(dim, 0), torch.eye(dim).to(codes).repeat(n_codes, 1)
        size = len(rows) if torch.is_grad_enabled() else _DIRECTIONS_AT_ONCE
        parts = zip(rows.split(size), axes.split(size), strict=True)
        pushed = [self._push(decoder, *part) for part in parts]
        clouds, images = map(torch.cat, zip(*pushed, strict=True))
        if dim > 1 and _differ(clouds[0].detach(), clouds[1].detach()):
            raise ValueError(
                "decoder must give the same cloud for the same code if G is to be formed, but it "
                "is random even in evaluation mode: use form='probe'"
            )
        images, unit = _in_own_units(images)
        return self._form(clouds).gram(clouds[::dim], images.unflatten(0, (-1, dim))) * unit**2

    def _probe(self, decoder: Function, codes: Tensor, probes: Tensor) -> Tensor:
        """Return ``G v`` for the relaxed distortion, and else ``v' G v``."""
        if self.form != "relaxed":
            clouds, images = self._push(decoder, codes, probes)
            images, unit = _in_own_units(images)
            return self._form(clouds).gram(clouds, images[:, None]).flatten() * unit**2
        wanted = torch.is_grad_enabled()
        with torch.enable_grad():
            codes = codes.clone().requires_grad_()
            clouds, images = self._push(decoder, codes, probes)
        images, unit = _in_own_units(images)
        forces = self._form(clouds).apply(clouds, images[:, None])[:, 0] / unit.to(images)
        return torch.autograd.grad(clouds, codes, forces, create_graph=wanted)[0] * unit**2

    @property
    def _length(self) -> float:
        """The unit in which clouds are measured. The Fisher metric does not depend on it."""
        return 1.0 if self.metric == "euclidean" else safe_unit(self.bandwidth or 0)

    def _push(self, decoder: Function, codes: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        clouds, images = push_forward(decoder, codes, directions)
        if (length := self._length) == 1:
            return clouds, images
        size = max(float(x.detach().abs().max()) for x in (clouds, images))
        if 0 < size * _MAX_BANDWIDTH < length:
            raise ValueError(
                f"bandwidth is too large for the decoded clouds, of size {size:.3g}: expected at "
                f"most {_MAX_BANDWIDTH:g} times that, got {self.bandwidth:.3g}"
            )
        return clouds / length, images / length

    def _form(self, clouds: Tensor) -> Any:
        if self.bandwidth is None or self.metric == "euclidean":
            return EuclideanForm()
        _, n_points, dim = clouds.shape
        return FisherForm(n_points, dim, self.bandwidth / self._length, self.quadrature)


def _mix(codes: Tensor, count: int, reach: float, generator: np.random.Generator) -> Tensor:
    """Return `count` points on lines through two codes, with each code in equally many pairs."""
    orders = [generator.permutation(len(codes)) for _ in range(-(-2 * count // len(codes)))]
    pairs = torch.from_numpy(np.concatenate(orders)[: 2 * count]).to(codes.device)
    starts, ends = codes[pairs[::2]], codes[pairs[1::2]]
    shares = torch.from_numpy(generator.uniform(-reach, 1 + reach, (count, 1))).to(codes)
    return starts + shares * (ends - starts)


def _differ(first: Tensor, second: Tensor) -> bool:
    """Whether two clouds differ by more than even half precision would explain."""
    return bool((first - second).abs().max() > 0.02 * first.abs().max())


def _in_own_units(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return `images` at unit size, and their size in the widest float, shaped to promote.

    The loss is of the fourth degree in them, which a nearly constant decoder would underflow.
    """
    unit = images.detach().abs().amax().clamp_min(torch.finfo(torch.float32).tiny ** 0.5)
    return images / unit, unit.to(dispatch.widest_float(images.device))[None]
