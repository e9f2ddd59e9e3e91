"""Autograd for a bilinear form whose value and first derivatives come from one fused kernel.

Clouds are ``(B, n, D)`` and directions ``(B, m, n, D)``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.definition import backward_with_graph


@dataclass(frozen=True)
class FusedForm:
    """A form's kernel, and the definitions in torch that its higher derivatives come from."""

    #: ``kernel(clouds, vectors, mix)`` returns the Gram matrices G, both gradients of
    #: ``tr(mix G)``, and any remarks. `mix` is symmetric and broadcasts to ``(B, m, m)``;
    #: if it is None, the gradients are not needed.
    kernel: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, ...]]
    gram_definition: Callable[[Tensor, Tensor], Tensor]
    #: None if the form has no `apply`.
    apply_definition: Callable[[Tensor, Tensor], Tensor] | None

    def gram(self, clouds: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
        """Return the inner products ``(B, m, m)``, and the kernel's remarks."""
        return _Gram.apply(clouds, vectors, self, dispatch.needs_gradient(clouds, vectors))

    def apply(self, clouds: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
        """Return ``H v`` for each direction, and the kernel's remarks."""
        return _Apply.apply(clouds, vectors, self)


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, clouds: Tensor, vectors: Tensor, form: FusedForm, wanted: bool
    ) -> tuple[Tensor, ...]:
        # With one direction the gradient is known up to a factor: take it while the field is hot.
        mix = vectors.new_ones(()) if wanted and vectors.shape[1] == 1 else None
        gram, d_clouds, d_vectors, *remarks = form.kernel(clouds, vectors, mix)
        ctx.save_for_backward(clouds, vectors, d_clouds, d_vectors)
        ctx.mark_non_differentiable(*remarks)
        ctx.form = form
        return gram, *remarks

    @staticmethod
    def backward(ctx: Any, mix: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (d_clouds, d_vectors) = (saved := ctx.saved_tensors)[:2], saved[2:]
        if torch.is_grad_enabled():
            return *backward_with_graph(ctx.form.gram_definition, inputs, mix), None, None
        if mix.shape[1] == 1:
            return d_clouds * mix, d_vectors * mix[..., None], None, None
        return *ctx.form.kernel(*inputs, (mix + mix.mT) / 2)[1:3], None, None


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, clouds: Tensor, vectors: Tensor, form: FusedForm) -> tuple[Tensor, ...]:
        half = torch.eye(vectors.shape[1], dtype=vectors.dtype, device=vectors.device) / 2
        _, _, images, *remarks = form.kernel(clouds, vectors, half)
        ctx.save_for_backward(clouds, vectors)
        ctx.mark_non_differentiable(*remarks)
        ctx.form = form
        return images, *remarks

    @staticmethod
    def backward(ctx: Any, others: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        clouds, vectors = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *backward_with_graph(ctx.form.apply_definition, (clouds, vectors), others), None
        m = vectors.shape[1]
        swap = torch.eye(2 * m, dtype=vectors.dtype, device=vectors.device).roll(m, 0) / 2
        d_clouds, d_both = ctx.form.kernel(clouds, torch.cat([vectors, others], 1), swap)[1:3]
        return d_clouds, d_both[:, :m], None
