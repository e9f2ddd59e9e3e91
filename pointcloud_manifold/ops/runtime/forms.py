"""Derivatives of a quadratic form whose value and gradient come from one kernel.

The form is ``G_ab = <v_a, v_b>``, for clouds ``(B, n, D)`` and directions ``(B, m, n, D)``. Higher
derivatives come from its definitions, which are written with differentiable operations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.operators import torch_op

type Definition = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Form:
    """A form whose kernel takes several directions at once, as those of the CPU do."""

    #: ``kernel(clouds, vectors, mix)`` returns G, and the gradients of ``trace(mix G)`` in the
    #: clouds and in the directions. `mix` is symmetric, or None if no gradient is needed. Further
    #: results ``(B, m, ...)`` are diagnostics, which `gram` and `apply` pass on.
    kernel: Callable[..., tuple[Tensor, ...]]
    gram_definition: Definition
    apply_definition: Definition
    #: The most directions that the kernel is given by `gram`, and by `apply`.
    max_gram: int = 1
    max_apply: int = 2**10

    def gram(self, clouds: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
        """Return the inner products ``(B, m, m)``, followed by the diagnostics."""
        if vectors.shape[1] <= self.max_gram:
            return _gram(clouds, vectors, self)
        images, *diagnostics = self.apply(clouds, vectors)
        return inner_products(vectors, images), *diagnostics

    def apply(self, clouds: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
        """Return ``H v`` for each direction, followed by the diagnostics."""
        if vectors.shape[1] <= self.max_apply:
            return _apply(clouds, vectors, self)
        groups = vectors.split(self.max_apply, 1)
        with progress("Computing the metric", len(groups)) as bar:
            parts = [_apply(clouds, group, self) for group in bar.each(groups)]
        return tuple(torch.cat(results, 1) for results in zip(*parts, strict=True))

    def trace(self, clouds: Tensor, vectors: Tensor, pull: bool) -> tuple[Tensor, ...]:
        """Return the kernel's results, which if `pull` include the gradients of ``trace(G)``."""
        mix = torch.eye(vectors.shape[1], dtype=vectors.dtype) if pull else None
        return self.kernel(clouds, vectors, mix)

    def cross(self, clouds: Tensor, vectors: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of ``sum_a <vectors_a, others_a>`` in `clouds` and `vectors`."""
        m = vectors.shape[1]
        swap = torch.eye(2 * m, dtype=vectors.dtype).roll(m, 0) / 2
        d_clouds, d_both = self.kernel(clouds, torch.cat([vectors, others], 1), swap)[1:3]
        return d_clouds, d_both[:, :m]


class DeviceForm(Form):
    """A form whose kernel takes each direction by itself, as those of other devices do.

    Here ``kernel(clouds, vectors, pull)`` returns the squared norms ``(B, m)``. If `pull`, their
    gradients in the clouds and in the directions follow, both of shape ``(B, m, n, D)``.
    """

    def trace(self, clouds: Tensor, vectors: Tensor, pull: bool) -> tuple[Tensor, ...]:
        """See `Form.trace`. The first two results are only meaningful for one direction."""
        values, *gradients = self.kernel(clouds, vectors, pull)
        d_clouds, d_vectors = gradients or (vectors, vectors)
        return values[..., None], d_clouds[:, 0], d_vectors

    def cross(self, clouds: Tensor, vectors: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """Use ``4 <u, w> = |u + w|^2 - |u - w|^2``, at unit lengths so that little cancels."""
        both = torch.stack([vectors, others])
        sizes = both.abs().amax((3, 4), keepdim=True).clamp(min=torch.finfo(both.dtype).tiny)
        u, w = both / sizes
        gradients = self.kernel(clouds, torch.cat([u + w, u - w], 1), True)[1:]
        d_clouds, d_vectors = (torch.sub(*x.chunk(2, 1)) * (sizes[1] / 4) for x in gradients)
        return (d_clouds * sizes[0]).sum(1), d_vectors


def inner_products(vectors: Tensor, images: Tensor) -> Tensor:
    """Return G from the directions and their ``H v``, in a float that TF32 does not round."""
    wide = dispatch.widest_float(vectors.device)
    products = vectors.flatten(2).to(wide) @ images.flatten(2).to(wide).mT
    return ((products + products.mT) / 2).to(vectors.dtype)


def _gram_backward(mix: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *_, (d_clouds, d_vectors), clouds, vectors, form = arguments
    if mix.shape[1] == 1:
        return d_clouds * mix, d_vectors * mix[..., None] if vectors.requires_grad else None
    return form.kernel(clouds, vectors, (mix + mix.mT) / 2)[1:3]


@torch_op(backward=_gram_backward, definition=lambda *args: args[2].gram_definition(*args[:2]))
def _gram(clouds: Tensor, vectors: Tensor, form: Form) -> tuple[tuple[Tensor, ...], ...]:
    # For one direction the gradient is known up to a factor, so the same pass computes it.
    pull = vectors.shape[1] == 1 and (clouds.requires_grad or vectors.requires_grad)
    gram, d_clouds, d_vectors, *diagnostics = form.trace(clouds, vectors, pull)
    return (gram, *diagnostics), (d_clouds, d_vectors)


def _apply_backward(others: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, clouds, vectors, form = arguments
    return form.cross(clouds, vectors, others)


@torch_op(backward=_apply_backward, definition=lambda *args: args[2].apply_definition(*args[:2]))
def _apply(clouds: Tensor, vectors: Tensor, form: Form) -> tuple[tuple[Tensor, ...], ...]:
    _, _, d_vectors, *diagnostics = form.trace(clouds, vectors, True)
    return (d_vectors / 2, *diagnostics), ()
