"""A metric on clouds, pulled back through a decoder to its latent space."""

import dataclasses
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from pointcloud_manifold.decoders.decoder import Decoder
from pointcloud_manifold.fisher.form import EuclideanForm, FisherForm, check_matrix_size

#: Decoded points that are held at once, with the decoder's activations for them.
_POINTS_AT_ONCE = 2**17
#: Differences of decoded clouds serve for paths that move them this many roundings or more.
_MIN_MOVE = 4000
#: Two quadratures agree if their values differ by less than this share.
_SAME = 2e-4


@dataclass(frozen=True)
class Pullback:
    """The metric ``G = J' H J`` on codes ``(B, dim)``. Results have the codes' dtype and device.

    A path's segments are measured between the decoded clouds, because the gradient of a
    Jacobian-vector product cannot see a ReLU's kinks. With `tangents`, they are measured by such
    products after all, for paths so short that their clouds differ by little more than rounding.
    """

    decoder: Decoder
    form: FisherForm | EuclideanForm
    scale: float = 1.0
    tangents: bool = False
    rtol: float = 2e-3

    @property
    def batch_size(self) -> int:
        """The number of codes to decode at once."""
        return max(8, _POINTS_AT_ONCE // self.decoder.shape[0])

    def fixed(self, rtol: float = 1.0, strict: bool = False) -> "Pullback":
        """Return the metric on one quadrature for all directions, at least as tight as `rtol`."""
        return dataclasses.replace(self, form=self.form.fixed(rtol, strict))

    def gram(self, points: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products ``(B, m, m)`` of the latent `vectors` ``(B, m, dim)``."""
        if len(points) == 0:
            return vectors @ vectors.mT
        size, parts = max(1, self.batch_size // vectors.shape[1]), []
        for codes, directions in zip(points.split(size), vectors.split(size), strict=True):
            clouds, images = self._push_forward(codes, directions)
            if not (finite := _finite(clouds) & _finite(images)).all():
                raise ValueError(
                    "decoder or its derivative is NaN or infinite at the code "
                    f"{codes[~finite.to(codes.device)][0].tolist()}"
                )
            parts.append(self.form.gram(clouds, images))
        return torch.cat(parts).to(points) * self.scale

    def matrix(self, points: Tensor) -> Tensor:
        """Return ``G``, of shape ``(B, dim, dim)``."""
        n_points, dim = points.shape
        check_matrix_size(n_points, dim)
        identity = torch.eye(dim, dtype=points.dtype, device=points.device)
        return self.gram(points, identity.expand(n_points, dim, dim))

    def held(self) -> AbstractContextManager[None]:
        """Return the context in which the decoder stays frozen."""
        return self.decoder.held()

    def rough_matrix(self, points: Tensor) -> Tensor:
        """Return ``G``."""
        return self.matrix(points)

    def match(self, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coordinates of both codes in their own order."""
        order = torch.arange(starts.shape[1], device=starts.device).expand(starts.shape)
        return order, order

    def apply(self, points: Tensor, vectors: Tensor) -> Tensor:
        """Return ``G v`` for one vector ``(B, dim)`` at each point."""
        return (self.matrix(points) @ vectors[..., None])[..., 0]

    @torch.no_grad()
    def solve(self, points: Tensor, covectors: Tensor, guess: Tensor, damping: float) -> Tensor:
        """Return v with ``G v + damping diag(G) (v - guess) = covectors``."""
        matrix = self.matrix(points)
        diagonal = matrix.diagonal(0, 1, 2)
        damped = matrix + torch.where(diagonal > 0, damping * diagonal, 1.0).diag_embed()
        return guess + torch.linalg.solve(damped, covectors - (matrix @ guess[..., None])[..., 0])

    def segments(self, paths: Tensor, guarded: bool = False) -> Tensor:
        """Return the squared lengths ``(B, T)`` of the segments of `paths` ``(B, T + 1, dim)``."""
        if not self.tangents:
            clouds = self.decoder(paths.flatten(0, 1))
            return self.image_segments(clouds.reshape(*paths.shape[:2], -1)).to(paths)
        middles, steps = (paths[:, 1:] + paths[:, :-1]) / 2, paths.diff(dim=1)
        if self.decoder.forward_mode:  # It has no second derivative; such paths hardly bend.
            middles = middles.detach()
        pushed = self.decoder.push_forward(middles.flatten(0, 1), steps.flatten(0, 1)[:, None])
        return self._gram_where_defined(*pushed).view(len(paths), -1).to(paths) * self.scale

    def image_segments(self, paths: Tensor) -> Tensor:
        """Do the same for paths of flat clouds ``(B, T + 1, n D)``."""
        moves = paths.diff(dim=1)
        middles = torch.add(paths[:, :-1], moves, alpha=0.5).flatten(0, 1)
        return self.image_gram(middles, moves.flatten(0, 1)[:, None]).view(len(paths), -1)

    def survey(self, grid: Tensor) -> Tensor:
        """Return a rough ``G`` at the nodes of a regular `grid` ``(*sizes, dim)``, per grid step.

        It comes from differences between neighbours, so it also shows what lies between them.
        """
        dim = grid.shape[-1]
        nodes = torch.cat([self.decoder(x) for x in grid.reshape(-1, dim).split(self.batch_size)])
        steps = torch.gradient(nodes.unflatten(0, grid.shape[:-1]), dim=tuple(range(dim)))
        gram = self._gram_where_defined(nodes, torch.stack(steps, dim).flatten(0, dim - 1))
        return gram.view(*grid.shape, dim).to(grid) * self.scale

    def linearize(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat clouds ``(B, n D)`` and their Jacobians ``(B, dim, n D)``, as decoded."""
        identity = torch.eye(points.shape[1], dtype=points.dtype, device=points.device)
        clouds, images = self._push_forward(points, identity.expand(len(points), -1, -1))
        return clouds.flatten(1).to(points.device), images.flatten(2).to(points.device)

    def image_gram(self, images: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products of `vectors` ``(B, m, n D)`` at flat clouds."""
        clouds, fields = (x.unflatten(-1, self.decoder.shape) for x in (images, vectors))
        return self._gram_where_defined(clouds, fields) * self.scale

    def suited_to(self, starts: Tensor, ends: Tensor) -> list[tuple[Tensor, "Pullback"]]:
        """Split pairs of codes into masks, each with the variant that can measure their paths."""
        return self._split(torch.stack([starts, torch.lerp(starts, ends, 0.382), ends], 1), [0, 2])

    def suited_to_shots(self, starts: Tensor, vectors: Tensor) -> list[tuple[Tensor, "Pullback"]]:
        """Do the same for the geodesics that leave `starts` with the velocities `vectors`."""
        codes = torch.stack([starts + t * vectors for t in (0, 0.382, 1)], 1)
        # A shot keeps one lattice: the coarse one, if that served for its start.
        fixed, strict = self.fixed(), self.fixed(strict=True)
        squares = (metric.gram(starts, vectors[:, None]).flatten() for metric in (fixed, self))
        served = torch.isclose(next(squares), next(squares), _SAME, 0)
        return [
            (mask & rows, dataclasses.replace(variant, form=metric.form))
            for mask, variant in self._split(codes, [0])
            for rows, metric in ((served, fixed), (~served, strict))
        ]

    def _split(self, codes: Tensor, given: list[int]) -> list[tuple[Tensor, "Pullback"]]:
        masks = []
        for part in codes.split(self.batch_size // 3):
            clouds = self.decoder(part.flatten(0, 1))
            finite = _finite(clouds).view(-1, 3)[:, given].to(part.device)
            if not finite.all():
                code = part[:, given][~finite][0].tolist()
                raise ValueError(f"decoder is NaN or infinite at the code {code}")
            # Rounding strikes the codes, the shape within the decoder, and the clouds it returns.
            clouds, inner = clouds.unflatten(0, (-1, 3)), self.decoder.eps
            shapes = clouds - clouds[:, :1].mean(2, keepdim=True)
            short = _is_short(clouds, torch.finfo(clouds.dtype).eps) | _is_short(shapes, inner)
            masks.append(short.to(part.device) | _is_short(part, inner))
        short = torch.cat(masks)
        return [(~short, self), (short, dataclasses.replace(self, tangents=True))]

    def _push_forward(self, codes: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        parts = [self.decoder.push_forward(codes, x) for x in vectors.split(self.batch_size, 1)]
        return parts[0] if len(parts) == 1 else (parts[0][0], torch.cat([x for _, x in parts], 1))

    def _gram_where_defined(self, clouds: Tensor, vectors: Tensor) -> Tensor:
        """Return Gram matrices that are infinite outside the decoder's domain."""
        if math.isfinite(clouds.detach().sum() + vectors.detach().sum()):
            return self.form.gram(clouds, vectors)
        finite = _finite(clouds) & _finite(vectors)
        gram = vectors.new_full((len(clouds), vectors.shape[1], vectors.shape[1]), math.inf)
        return gram.index_put((finite,), self.form.gram(clouds[finite], vectors[finite]))


def _finite(batch: Tensor) -> Tensor:
    return batch.detach().flatten(1).sum(1).isfinite()


def _is_short(paths: Tensor, eps: float) -> Tensor:
    paths = paths.flatten(2)
    return paths.diff(dim=1).norm(dim=2).sum(1) <= _MIN_MOVE * eps * paths[:, 0].norm(dim=1)
