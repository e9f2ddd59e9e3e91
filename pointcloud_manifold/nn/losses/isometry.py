"""The isometric regularizer."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold._limits import check_length, check_size
from pointcloud_manifold._validation import (
    RandomState,
    as_real,
    check_choice,
    check_count,
    check_flag,
    check_positive,
)
from pointcloud_manifold.decoders.context import check_context
from pointcloud_manifold.decoders.decoder import Decoder
from pointcloud_manifold.decoders.random_numbers import (
    KEY_STEP,
    centred_uniform,
    make_key,
    random_integers,
)
from pointcloud_manifold.fisher.form import EuclideanForm, FisherForm
from pointcloud_manifold.nn.losses.batch_statistics import BatchStatistics
from pointcloud_manifold.nn.losses.samples import Samples, push_checked
from pointcloud_manifold.nn.ranks import Ranks
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.inputs import as_input, as_input_cloud, is_readable

#: Up to this many latent dimensions, all of G costs little more than a probe and has no noise.
_MAX_DIM_OF_FULL = 4
#: Beyond them, the full form decodes at most this many directions, batch times latent size.
_MAX_DIRECTIONS = 2**14
#: Fewer samples would say little about the scale c.
_MIN_SAMPLES = 8
_MAX_SAMPLES = 2**20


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
    normalization that is being trained uses the statistics of the batch's codes. If the decoder
    draws random points, as AtlasNet does, all codes of a call get the same ones.

    On the CPU, NaN or infinity in the codes or the clouds raises a ValueError. On other devices
    and under ``torch.compile`` the loss is NaN instead, so that no call waits for the device.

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
        Decides the mixing, the probes and the decoder's own draws.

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

    _key: Tensor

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
        check_length(self.bandwidth or 1.0, "bandwidth")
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
        with torch.inference_mode(False):  # The key is advanced in place.
            self.register_buffer("_key", torch.tensor(make_key(random_state)), persistent=False)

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

    def forward(
        self,
        decoder: Callable[..., Tensor],
        codes: Tensor,
        random_state: RandomState = None,
        *,
        context: Any = None,
    ) -> Tensor:
        """Return the loss, a scalar with the codes' device and at least single precision.

        Parameters
        ----------
        decoder : torch module or function
            Maps codes ``(B, m)`` to clouds ``(B, n, D)``.
        codes : Tensor, shape (B, m)
            Those of the batch. Gradients reach the encoder through them.
        random_state : int or numpy.random.Generator, optional
            Decides this call's draws, in place of the module's own stream. Leave it out inside a
            CUDA graph, whose replays would all repeat those draws.
        context : Tensor, or tuple, list or dict of tensors, optional
            The conditions of a conditional decoder, with one row for each code. It is then called
            as ``decoder(z, context)``, and G is its metric in z alone. Conditions are never mixed:
            a z between two codes takes that of the nearer one. Gradients reach them.
        """
        if torch.compiler.is_compiling():
            # The compiler cannot resume inside this block. If it fails to trace any part of the
            # loss, it gives up the whole method, and all of the loss runs eagerly below.
            try:
                return self._checked_loss(decoder, codes, context, random_state)
            finally:
                pass
        eager = torch.compiler.disable(self._checked_loss)
        if not torch.is_inference_mode_enabled():
            return eager(decoder, codes, context, random_state)
        with torch.inference_mode(False), torch.no_grad():  # The metric needs derivatives.
            return eager(decoder, as_real(codes, "codes").clone(), context, random_state)

    def extra_repr(self) -> str:
        """Return the settings."""
        names = ("bandwidth", "metric", "quadrature", "form", "scale_free", "mixup", "n_samples")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _checked_loss(
        self, decoder: Callable[..., Tensor], codes: Tensor, context: Any, random_state: RandomState
    ) -> Tensor:
        codes = as_input(codes, "codes")
        if codes.ndim != 2 or codes.numel() == 0:
            raise ValueError(
                f"codes must have shape (batch, latent_dim), not empty, got {tuple(codes.shape)}"
            )
        check_context(context, len(codes))
        together = self.synchronize and self.training and torch.is_grad_enabled()
        key = self._next_key(codes.device) if random_state is None else make_key(random_state)
        ranks = Ranks(codes, key, together)
        wrapped = Decoder(decoder, codes.shape[1], trainable=True, context=context, key=ranks.seed)
        if torch.is_grad_enabled():
            wrapped.statistics = BatchStatistics(wrapped, codes, together)
        with dispatch.no_autocast():
            loss = self._loss(wrapped, codes, ranks)
        if is_readable(loss) and not loss.isfinite():
            raise ValueError(
                f"decoder must have a metric whose loss fits in {codes.dtype}: change the units of "
                "the clouds or of the codes"
            )
        return loss

    def _next_key(self, device: torch.device) -> Tensor:
        """Advance the module's random stream on `device`, in place, so that a replay does too."""
        if self._key.device != device:
            self._key = dispatch.from_host(self._key, device)
        return self._key.add_(KEY_STEP)

    def _loss(self, decoder: Decoder, codes: Tensor, ranks: Ranks) -> Tensor:
        dim = decoder.dim
        full = self.form == "full" or (self.form != "probe" and dim <= _MAX_DIM_OF_FULL)
        count, samples, probes = self._draw(
            codes, ranks, 0 if full else dim, decoder.context is not None
        )
        # Each form compares something that is linear in G with its value for the identity.
        if full:
            found, size = self._matrices_at(decoder, samples), dim
            plain = torch.eye(dim, dtype=found.dtype, device=found.device)
            sums = torch.stack([found.diagonal(0, 1, 2).sum(), plain.sum() * len(found)])
        elif self.form == "relaxed":
            found, size = self._products(decoder, samples, probes), dim
            plain = probes.to(found)
            sums = (torch.stack([found, plain]) * plain).sum((1, 2))
        else:
            clouds, images, unit = self._push(decoder, samples, probes)
            found = self._form(clouds).gram(clouds, images).flatten() * unit.square()
            size = dim * (dim + 2)
            plain = probes.square().sum(1).to(found)
            sums = torch.stack([found, plain]).sum(1)
        scale = torch.div(*ranks.sum(sums).unbind())
        squares = ranks.sum((found - scale * plain).square().sum()) / count
        # A constant decoder has no scale. Its errors are zero, and so is its loss.
        distortion = (squares / (size * (scale + (scale == 0)).square())).to(codes.dtype)
        self.distortion, self._matrices = distortion.detach(), found.detach() if full else None
        return distortion if self.scale_free else squares.to(codes.dtype)

    def _draw(
        self, codes: Tensor, ranks: Ranks, probe_dim: int, conditional: bool
    ) -> tuple[int, Samples, Tensor]:
        """Return the number of samples on all ranks, and this rank's samples z and probes v."""
        if self.mixup is None:
            count, rows, n_rounds = ranks.size, ranks.rows, 0
        else:
            count = max(self.n_samples or max(_MIN_SAMPLES, (ranks.size + 1) // 2), ranks.count)
            rows, n_rounds = ranks.share(count), -(-2 * count // ranks.size)
        sizes = [n_rounds * ranks.size, count * (1 + probe_dim)]
        shuffling, others = random_integers(ranks.seed, sum(sizes), codes.device).split(sizes)
        uniform = centred_uniform(others.view(count, -1)[rows], codes.dtype)
        probes = uniform[:, 1:].erfinv() * math.sqrt(2)
        own = torch.arange(len(probes), device=codes.device)
        if self.mixup is None:
            return count, Samples(codes, own, len(codes)), probes
        # Each round shuffles all codes, so that each takes part in equally many pairs.
        order = shuffling.view(n_rounds, -1).argsort(1).flatten()[2 * rows.start : 2 * rows.stop]
        starts, ends = ranks.join(codes).index_select(0, order).unflatten(0, (-1, 2)).unbind(1)
        offsets = (0.5 + self.mixup) * uniform[:, :1]
        if conditional:
            # Each z lies nearer to its start, whose context it takes. The starts are codes of this
            # rank, so no context is sent between ranks. They are a stratified sample: the rank's
            # batch is cut into one equal part for each z, and the shuffle picks a row in that part.
            own = (own * len(codes) + order[::2] * len(codes) // ranks.size) // len(own)
            starts, offsets = codes.index_select(0, own), -offsets.abs()
        return count, Samples(starts.lerp(ends, 0.5 + offsets), own, len(codes)), probes

    def _matrices_at(self, decoder: Decoder, samples: Samples) -> Tensor:
        """Return G, of shape ``(B, m, m)``."""
        codes, rows, batch_size = samples
        n_codes, dim = codes.shape
        if dim > _MAX_DIM_OF_FULL:
            what = f"directions to decode for form='full' ({n_codes} codes x {dim})"
            check_size(n_codes * dim, what, _MAX_DIRECTIONS, "use form='probe' or 'relaxed'")
        copies = Samples(codes.repeat_interleave(dim, 0), rows.repeat_interleave(dim), batch_size)
        axes = torch.eye(dim, dtype=codes.dtype, device=codes.device).repeat(n_codes, 1)
        clouds, images, unit = self._push(decoder, copies, axes, needs_one_cloud=dim > 1)
        images = images.view(n_codes, dim, *clouds.shape[1:])
        return self._form(clouds).gram(clouds[::dim], images) * unit.square()

    def _products(self, decoder: Decoder, samples: Samples, probes: Tensor) -> Tensor:
        """Return ``G v``, of shape ``(B, m)``, as the pull-back of ``H J v``."""
        wanted, (codes, rows, batch_size) = torch.is_grad_enabled(), samples
        with torch.enable_grad():
            if not torch.compiler.is_compiling():
                codes = codes.clone().requires_grad_()
            clouds, images, unit = self._push(decoder, Samples(codes, rows, batch_size), probes)
        forces = self._form(clouds).apply(clouds, images)[:, 0] / unit.to(images)
        if torch.compiler.is_compiling():  # It cannot trace autograd.grad.
            decoder.context_rows = rows
            (pulled,) = torch.func.vjp(decoder, codes)[1](forces)
        else:
            (pulled,) = torch.autograd.grad(clouds, codes, forces, create_graph=wanted)
        return pulled * unit.square()

    def _push(
        self, decoder: Decoder, samples: Samples, vectors: Tensor, needs_one_cloud: bool = False
    ) -> tuple[Tensor, ...]:
        """Return the clouds, the images ``(B, 1, n, D)`` of `vectors` over a unit, and that unit.

        The loss is of the fourth degree in the images, so a nearly constant decoder would underflow
        it. They are scaled to about one bandwidth, and the unit ``(1,)`` has the widest float.
        """
        clouds, images = push_checked(decoder, samples, vectors, needs_one_cloud)
        clouds = as_input_cloud(clouds, "the decoder's output")
        images = as_input(images, "the decoder's derivative")
        length = self.bandwidth if self.metric == "fisher" and self.bandwidth else 1.0
        unit = (images.detach().abs().amax() / length).clamp_min(2.0**-63)
        return clouds, images / unit, unit.to(dispatch.widest_float(unit.device))[None]

    def _form(self, clouds: Tensor) -> FisherForm | EuclideanForm:
        if self.metric == "euclidean":
            return EuclideanForm()
        _, n_points, dim = clouds.shape
        return FisherForm(n_points, dim, self.bandwidth, self.quadrature, device=clouds.device)
