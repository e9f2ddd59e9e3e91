"""The Wasserstein embedding's objective: a contrastive loss, and perhaps a Chamfer distance."""

import copy

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import RandomState
from pointcloud_manifold.learning.recipes.reconstruction import reconstruction_loss
from pointcloud_manifold.learning.training.objective import Objective, Step, seeded_torch
from pointcloud_manifold.nn import Augmentation, ContrastiveLoss, SharedMLPEncoder


class Contrast(Objective):
    """Tell clouds apart by the codes of two views, and perhaps decode the first to its cloud.

    The clouds are standardized. Their unit `scale` and their mean `radius` are in the data's own
    units. `weight` is that of the Chamfer distance. `labels` holds the classes of the training
    clouds and those of the held-out ones, if training is supervised.
    """

    compares_clouds = True

    def __init__(
        self,
        networks: tuple[nn.Module, nn.Module],
        loss: ContrastiveLoss,
        weight: float,
        augmentation: Augmentation,
        scale: float,
        radius: float,
        labels: tuple[Tensor, Tensor] | None,
    ) -> None:
        super().__init__(temperature=loss.temperature)
        self.encoder, self.decoder = networks
        self.loss, self.weight, self.augmentation = loss, weight, copy.deepcopy(augmentation)
        self.scale, self.radius, self.labels = scale, radius, labels

    def forward(self, clouds: Tensor, step: Step) -> Tensor:
        """Return the loss of one batch."""
        # Each rank augments the whole batch, so that the draws are those of one process.
        views = [step.shard(view) for view in self._views(clouds, step.generator)]
        labels = None if self.labels is None else step.shard(self.labels[0][step.rows])
        loss, chamfer = self._losses(step.shard(clouds), views, labels, step.rng)
        if chamfer is not None:
            step.record("chamfer", chamfer)
        return step.record("loss", loss)

    def validate(self, clouds: Tensor, rows: Tensor) -> Tensor:
        """Return the loss, on the same views and directions each time."""
        seed = int(rows[0])
        with seeded_torch(seed, clouds.device):  # A user's augmentation may use torch's generator.
            views = self._views(clouds, torch.Generator(clouds.device).manual_seed(seed))
        labels = None if self.labels is None else self.labels[1][rows]
        return self._losses(clouds, views, labels, seed)[0]

    def synchronize(self, enabled: bool) -> None:
        """Set whether the loss and the encoder's normalization join the batches of all ranks."""
        for module in self.modules():
            if isinstance(module, ContrastiveLoss | SharedMLPEncoder):
                module.synchronize = enabled

    def _views(self, clouds: Tensor, generator: torch.Generator) -> list[Tensor]:
        return [self.augmentation(clouds * self.scale, generator) / self.scale for _ in range(2)]

    def _losses(
        self, clouds: Tensor, views: list[Tensor], labels: Tensor | None, random_state: RandomState
    ) -> tuple[Tensor, Tensor | None]:
        """Return the whole loss, and the Chamfer distance in it if there is a decoder."""
        first, second = self.encoder(torch.cat(views)).chunk(2)
        self.loss.temperature = self.hyperparameters["temperature"]
        loss = self.loss.unchecked(first, second, labels, random_state)
        if not self.weight:
            return loss, None
        decoded = self.decoder(first.clone())  # A user's decoder may work in place.
        chamfer = reconstruction_loss(decoded, clouds, 0) * (self.scale / self.radius) ** 2
        return torch.lerp(loss, chamfer, self.weight), chamfer
