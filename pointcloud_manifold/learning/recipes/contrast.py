"""The Wasserstein embedding's objective: a contrastive loss, and perhaps a Chamfer distance."""

import copy

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import RandomState
from pointcloud_manifold.learning.recipes.embedding_networks import ProjectionHead
from pointcloud_manifold.learning.recipes.reconstruction import reconstruction_loss
from pointcloud_manifold.learning.training.objective import Objective, Step, seeded_torch
from pointcloud_manifold.nn import Augmentation, ContrastiveLoss, SharedMLPEncoder

#: The noise of the default views, in units of the clouds' mean radius.
_JITTER = 0.01
#: Their range of factors for each axis. Milder ones gave worse codes on ModelNet40.
_STRETCH = (0.55, 1.45)


class Contrast(Objective):
    """Tell clouds apart by the codes of two views, and perhaps decode the first to its cloud.

    `networks` holds the encoder, the decoder, and the head through which the loss sees the codes.
    The clouds are standardized. Their unit `scale` and their mean `radius` are in the data's own
    units. `weight` is that of the Chamfer distance. `labels` holds the classes of the training
    clouds and those of the held-out ones, if training is supervised.
    """

    compares_clouds = True

    def __init__(
        self,
        networks: tuple[nn.Module, nn.Module, nn.Module],
        loss: ContrastiveLoss,
        weight: float,
        augmentation: Augmentation,
        scale: float,
        radius: float,
        labels: tuple[Tensor, Tensor] | None,
    ) -> None:
        super().__init__(temperature=loss.temperature)
        self.encoder, self.decoder, self.head = networks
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
        """Set whether the loss and the networks' normalization join the batches of all ranks."""
        for module in self.modules():
            if isinstance(module, ContrastiveLoss | SharedMLPEncoder | ProjectionHead):
                module.synchronize = enabled

    def _views(self, clouds: Tensor, generator: torch.Generator) -> list[Tensor]:
        return [self.augmentation(clouds * self.scale, generator) / self.scale for _ in range(2)]

    def _losses(
        self, clouds: Tensor, views: list[Tensor], labels: Tensor | None, random_state: RandomState
    ) -> tuple[Tensor, Tensor | None]:
        """Return the whole loss, and the Chamfer distance in it if there is a decoder."""
        codes = self.encoder(torch.cat(views))
        self.loss.temperature = self.hyperparameters["temperature"]
        first, second = self.head(codes).chunk(2)
        loss = self.loss.unchecked(first, second, labels, random_state)
        if not self.weight:
            return loss, None
        decoded = self.decoder(codes[: len(clouds)].clone())  # A user's decoder may work in place.
        chamfer = reconstruction_loss(decoded, clouds, 0) * (self.scale / self.radius) ** 2
        return torch.lerp(loss, chamfer, self.weight), chamfer


def default_views(radius: float, encoder: nn.Module, has_decoder: bool) -> Augmentation:
    """Return the augmentation for clouds of this mean `radius`.

    It does not turn them, since headings often tell classes apart. A decoder could not know how a
    view was stretched. Other encoders than ours may depend on the number or density of the points.
    """
    if has_decoder:
        return Augmentation(rotate=False, jitter=_JITTER * radius)
    share = 1 / 3 if isinstance(encoder, SharedMLPEncoder) else None
    return Augmentation(rotate=False, jitter=_JITTER * radius, n_points=share, stretch=_STRETCH)


def earlier_views(radius: float, dim: int, up_axis: int) -> Augmentation:
    """Return the augmentation of Katageri et al., the default in format versions 1 and 2."""
    return Augmentation(up_axis if dim == 3 else 2, dim in (2, 3), (0.8, 1.25), _JITTER * radius)
