"""Higher derivatives of a fused kernel come from its definition in torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def backward_with_graph(
    definition: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor
) -> tuple[Tensor | None, ...]:
    """Return a differentiable gradient for each of `inputs` that requires one, and else None."""
    # Aliases keep the derivatives partial when one input was computed from another.
    aliases = [x.view_as(x) for x in inputs]
    wanted = [x for x in aliases if x.requires_grad]
    grads = iter(torch.autograd.grad(definition(*aliases), wanted, cotangent, create_graph=True))
    return tuple(next(grads) if x.requires_grad else None for x in aliases)
