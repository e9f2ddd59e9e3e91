"""Adam in a chosen precision, with a state that is all tensors and JSON."""

import torch
from torch import Tensor

from pointcloud_manifold.learning.tensor_file import with_prefix
from pointcloud_manifold.learning.training.config import Plan
from pointcloud_manifold.learning.training.objective import Objective


class Optimization:
    """Update the weights of `module`, which is on `device`."""

    def __init__(self, module: Objective, plan: Plan, device: torch.device) -> None:
        self.module, self._device, self._autocast_dtype = module, device, plan.autocast_dtype
        self.weights = {name: x for name, x in module.named_parameters() if x.requires_grad}
        if not self.weights:
            raise ValueError("the networks must have weights that require gradients, got none")
        self._adam = torch.optim.Adam(
            self.weights.values(), betas=plan.betas, weight_decay=plan.weight_decay, fused=True
        )
        self.scaler = torch.amp.GradScaler(device.type, enabled=plan.autocast_dtype == torch.half)

    def autocast(self) -> torch.autocast:
        """Return the context of a forward pass."""
        # In older torch, a weight cached in a pass without gradient gets none in the next.
        dtype = self._autocast_dtype
        return torch.autocast(self._device.type, dtype, dtype is not None, cache_enabled=False)

    def descend(self, loss: Tensor, rate: float) -> None:
        """Take one step."""
        self._adam.param_groups[0]["lr"] = rate
        self.scaler.scale(loss).backward()
        self.scaler.step(self._adam)
        self.scaler.update()
        self._adam.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """Return the module's state and Adam's, not copied."""
        moments = {
            f"adam/{name}/{key}": value
            for name, weight in self.weights.items()
            for key, value in self._adam.state.get(weight, {}).items()
        }
        return self.module.state_dict(prefix="module/") | moments

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Undo :meth:`tensors`."""
        self.module.load_state_dict(with_prefix("module/", tensors))
        for name, weight in self.weights.items():
            for key, value in with_prefix(f"adam/{name}/", tensors).items():
                # The fused kernel takes the moments to lie in memory as their weight does.
                kept = value if key == "step" else torch.empty_like(weight).copy_(value)
                self._adam.state[weight][key] = kept.to(weight.device)
