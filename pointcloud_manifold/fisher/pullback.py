"""A metric on clouds, pulled back through a decoder to its latent space."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.decoders.decoder import Decoder
from pointcloud_manifold.fisher.form import EuclideanForm, FisherForm, check_matrix_size
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import chunk_size

#: A guess at how many numbers the decoder and the metric hold for each decoded point.
_ENTRIES_PER_POINT = 32
#: Differences of decoded clouds are accurate enough for a path that moves them by this many
#: rounding errors.
_MIN_MOVE = 4000
#: Two quadratures agree if their values differ by less than this share.
_SAME = 2e-4
#: A path's length is estimated from its ends and from the point this far along it. Unlike the
#: middle, that point is no centre of symmetry, at which a decoder might return to the same cloud.
_INNER = 0.382
#: Up to this many dimensions, a preconditioner takes the metric's exact matrix.
_FEW_DIMENSIONS = 8
#: Kinks are looked for in this many equal steps along the straight line.
_KINK_STEPS = 64
#: They count if a typical step turns the decoded path by this angle.
_MIN_TURN = 0.01
#: The default tolerance among many kinks, whose local minima differ by about as much.
#: The second figure holds beyond the third number of dimensions.
_KINKED_RTOL, _WIDE_KINKED_RTOL, _WIDE_KINKED = 2e-2, 3e-2, 128
#: That of other paths beyond this many dimensions, where the last gains take half of the time.
_WIDE_RTOL, _WIDE = 5e-3, 64


@dataclass(frozen=True)
class Pullback:
    """The metric ``G = J' H J`` on codes ``(B, dim)``. Results have the codes' dtype and device.

    A path's segments are measured between the decoded clouds, because the gradient of a
    Jacobian-vector product cannot see a ReLU's kinks. With `tangents`, they are measured by such
    products after all, for paths so short that their clouds differ by little more than rounding.

    The `kinked` variant is for paths that cross kinks all along, as on a trained ReLU decoder.
    """

    decoder: Decoder
    form: FisherForm | EuclideanForm
    scale: float = 1.0
    tangents: bool = False
    kinked: bool = False
    #: How many segments of a path share one evaluation of the clouds' metric. See `spanning`.
    span: int = 1
    rtol: float = 2e-3

    @property
    def batch_size(self) -> int:
        """The number of codes to decode at once."""
        return max(8, chunk_size(_ENTRIES_PER_POINT * self.decoder.shape[0]))

    def fixed(self, rtol: float = 1.0, strict: bool = False) -> "Pullback":
        """Return the metric on one quadrature for all directions, at least as tight as `rtol`."""
        return dataclasses.replace(self, form=self.form.fixed(rtol, strict))

    def spanning(self, span: int) -> "Pullback":
        """Return a cheaper variant, whose `segments` are good enough to guide a search.

        It measures a secant across each `span` segments, and scales their Euclidean lengths by the
        ratio of that secant's true length to its Euclidean one.
        """
        return dataclasses.replace(self.fixed(), span=span)

    def gram(self, points: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products ``(B, m, m)`` of the latent `vectors` ``(B, m, dim)``."""
        return _require_finite(self._gram(points, vectors), points)

    def matrix(self, points: Tensor) -> Tensor:
        """Return ``G``, of shape ``(B, dim, dim)``."""
        return _require_finite(self._matrix(points), points)

    def rough_matrix(self, points: Tensor) -> Tensor:
        """Return ``G`` without waiting for the device. It is infinite outside the domain.

        In many dimensions, and among many kinks, G holds only very near its point. The far cheaper
        ``J' J`` then serves as well, scaled to agree with G in one direction.
        """
        if not self.kinked and points.shape[1] <= _FEW_DIMENSIONS:
            return self._matrix(points)
        check_matrix_size(*points.shape)
        matrices = []
        for some in points.split(max(1, self.batch_size // points.shape[1])):
            clouds, jacobians = self.linearize(some)
            probes = jacobians.sum(1, keepdim=True)
            ratios = self.fixed().image_gram(clouds, probes) / (probes @ probes.mT)
            matrices.append(jacobians @ jacobians.mT * ratios)
        return torch.cat(matrices).to(points)

    def match(self, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coordinates of both codes in their own order."""
        order = torch.arange(starts.shape[1], device=starts.device).expand(starts.shape)
        return order, order

    def apply(self, points: Tensor, vectors: Tensor) -> Tensor:
        """Return ``G v`` for one vector ``(B, dim)`` at each point."""
        return (self.matrix(points) @ vectors[..., None])[..., 0]

    def segments(self, paths: Tensor, guarded: bool = False) -> Tensor:
        """Return the squared lengths ``(B, T)`` of the segments of `paths` ``(B, T + 1, dim)``."""
        if not self.tangents:
            clouds = self.decoder(paths.flatten(0, 1)).reshape(*paths.shape[:2], -1)
            span = math.gcd(self.span, paths.shape[1] - 1)
            squares = self.image_segments(clouds[:, ::span])
            if span > 1:
                steps, secants = (
                    x.diff(dim=1).square().sum(2) for x in (clouds, clouds[:, ::span])
                )
                squares = steps * (squares / secants.where(secants > 0, 1)).repeat_interleave(
                    span, 1
                )
            return squares.to(paths)
        middles, steps = (paths[:, 1:] + paths[:, :-1]) / 2, paths.diff(dim=1)
        pushed = self.decoder.push_forward(middles.flatten(0, 1), steps.flatten(0, 1)[:, None])
        return self._gram_where_defined(*pushed).view(len(paths), -1).to(paths)

    def image_segments(self, paths: Tensor) -> Tensor:
        """Do the same for paths of flat clouds ``(B, T + 1, n D)``."""
        moves = paths.diff(dim=1)
        middles = torch.add(paths[:, :-1], moves, alpha=0.5).flatten(0, 1)
        return self.image_gram(middles, moves.flatten(0, 1)[:, None]).view(len(paths), -1)

    def grid_matrices(self, grid: Tensor) -> Tensor:
        """Return a rough ``G`` at the nodes of a regular `grid` ``(*sizes, dim)``, per grid step.

        It comes from differences between neighbours, so it also shows what lies between them.
        """
        dim = grid.shape[-1]
        nodes = self._decode(grid.reshape(-1, dim))
        steps = torch.gradient(nodes.unflatten(0, grid.shape[:-1]), dim=tuple(range(dim)))
        gram = self._gram_where_defined(nodes, torch.stack(steps, dim).flatten(0, dim - 1))
        return gram.view(*grid.shape, dim).to(grid)

    def linearize(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat clouds ``(B, n D)`` and their Jacobians ``(B, dim, n D)``, as decoded."""
        clouds, images = self._push_forward(points, _axes(points))
        return clouds.flatten(1).to(points.device), images.flatten(2).to(points.device)

    def image_gram(self, images: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products of `vectors` ``(B, m, n D)`` at flat clouds."""
        clouds, fields = (x.unflatten(-1, self.decoder.shape) for x in (images, vectors))
        return self._gram_where_defined(clouds, fields)

    def suited_to(self, starts: Tensor, ends: Tensor) -> list[tuple[Tensor, "Pullback"]]:
        """Split pairs of codes into masks, each with the variant that can measure their paths."""
        return self._split(torch.stack([starts, torch.lerp(starts, ends, _INNER), ends], 1), [0, 2])

    def split_by_kinks(self, pairs: Tensor) -> list[tuple[Tensor, "Pullback"]]:
        """Split `pairs` ``(B, 2, dim)`` by whether most steps between them cross a kink.

        Along a smooth curve, each order of differences is far smaller than the one before. Kinks
        make the second differences erratic, so that the fourth ones are larger.
        """
        times = torch.arange(_KINK_STEPS + 1, device=pairs.device).to(pairs)[:, None] / _KINK_STEPS
        masks = []
        for some in pairs.split(max(1, self.batch_size // len(times))):
            codes = torch.lerp(some[:, :1], some[:, 1:], times).flatten(0, 1)
            clouds = self._decode(codes).reshape(len(some), len(times), -1)
            first, second, fourth = (
                clouds.diff(order, 1).norm(dim=2).sort().values[:, _KINK_STEPS // 2]
                for order in (1, 2, 4)
            )
            masks.append((fourth > second) & (second > _MIN_TURN * first))
        kinked, dim = torch.cat(masks).to(pairs.device), pairs.shape[2]
        smooth = dataclasses.replace(self, rtol=_WIDE_RTOL) if dim > _WIDE else self
        rtol = _WIDE_KINKED_RTOL if dim > _WIDE_KINKED else _KINKED_RTOL
        return [(~kinked, smooth), (kinked, dataclasses.replace(self, kinked=True, rtol=rtol))]

    def suited_to_shots(self, starts: Tensor, vectors: Tensor) -> list[tuple[Tensor, "Pullback"]]:
        """Do the same for the geodesics that leave `starts` with the velocities `vectors`."""
        codes = torch.stack([starts + t * vectors for t in (0, _INNER, 1)], 1)
        # A geodesic keeps one lattice throughout: the coarse one, if that is accurate at its start.
        fixed, strict = self.fixed(), self.fixed(strict=True)
        squares = (metric.gram(starts, vectors[:, None]).flatten() for metric in (fixed, self))
        served = torch.isclose(next(squares), next(squares), _SAME, 0)
        return [
            (mask & rows, dataclasses.replace(variant, form=metric.form))
            for mask, variant in self._split(codes, [0])
            for rows, metric in ((served, fixed), (~served, strict))
        ]

    def _split(self, codes: Tensor, given: list[int]) -> list[tuple[Tensor, "Pullback"]]:
        """Split paths ``(B, 3, dim)`` into long and short ones. The `given` nodes must decode."""
        masks = []
        for part in codes.split(self.batch_size // 3):
            clouds = self.decoder(part.flatten(0, 1))
            clouds, inner = clouds.unflatten(0, (-1, 3)), self.decoder.eps
            _require_finite(clouds[:, given].flatten(0, 1), part[:, given].flatten(0, 1))
            # Rounding affects the returned clouds, the centred shapes inside the decoder, and the
            # codes.
            shapes = clouds - clouds[:, :1].mean(2, keepdim=True)
            short = _is_short(clouds, torch.finfo(clouds.dtype).eps) | _is_short(shapes, inner)
            masks.append(short.to(part.device) | _is_short(part, inner))
        short = torch.cat(masks)
        return [(~short, self), (short, dataclasses.replace(self, tangents=True))]

    def _decode(self, codes: Tensor) -> Tensor:
        return torch.cat([self.decoder(x) for x in codes.split(self.batch_size)])

    def _matrix(self, points: Tensor) -> Tensor:
        check_matrix_size(*points.shape)
        return self._gram(points, _axes(points))

    def _gram(self, points: Tensor, vectors: Tensor) -> Tensor:
        if len(points) == 0:
            return vectors @ vectors.mT
        size = max(1, self.batch_size // vectors.shape[1])
        parts = list(zip(points.split(size), vectors.split(size), strict=True))
        with progress("Computing the metric", len(parts)) as bar:
            grams = [self._gram_where_defined(*self._push_forward(*x)) for x in bar.each(parts)]
        return torch.cat(grams).to(points)

    def _push_forward(self, codes: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        parts = [self.decoder.push_forward(codes, x) for x in vectors.split(self.batch_size, 1)]
        return parts[0] if len(parts) == 1 else (parts[0][0], torch.cat([x for _, x in parts], 1))

    def _gram_where_defined(self, clouds: Tensor, vectors: Tensor) -> Tensor:
        """Return Gram matrices that are infinite outside the decoder's domain."""
        # Masks cost less than a wait for a device, but more than a look on the CPU.
        if dispatch.may_wait(clouds) and math.isfinite(
            clouds.detach().sum() + vectors.detach().sum()
        ):
            return self.form.gram(clouds, vectors) * self.scale
        finite = (_finite(clouds) & _finite(vectors))[:, None, None]
        gram = self.form.gram(clouds.where(finite, 0), vectors.where(finite[..., None], 0))
        return (gram * self.scale).where(finite, math.inf)


def _axes(points: Tensor) -> Tensor:
    """Return the unit vectors ``(B, dim, dim)`` at each point."""
    identity = torch.eye(points.shape[1], dtype=points.dtype, device=points.device)
    return identity.expand(len(points), -1, -1)


def _finite(batch: Tensor) -> Tensor:
    return batch.detach().flatten(1).sum(1).isfinite()


def _require_finite(results: Tensor, codes: Tensor) -> Tensor:
    """Return `results`, or name the first of the `codes` whose result is not finite."""
    if not (finite := _finite(results)).all():
        code = codes[~finite.to(codes.device)][0].tolist()
        raise ValueError(f"decoder or its derivative is NaN or infinite at the code {code}")
    return results


def _is_short(paths: Tensor, eps: float) -> Tensor:
    paths = paths.flatten(2)
    return paths.diff(dim=1).norm(dim=2).sum(1) <= _MIN_MOVE * eps * paths[:, 0].norm(dim=1)
