"""What a Wasserstein embedding is made of, and what it is trained for."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import check_choice, check_count, check_flag
from pointcloud_manifold.learning._loss import reconstruction_loss
from pointcloud_manifold.learning._networks import Blueprint, own_parts
from pointcloud_manifold.learning.clouds import as_data_set
from pointcloud_manifold.learning.labels import as_labels
from pointcloud_manifold.learning.training.objective import Objective, Step, seeded_torch
from pointcloud_manifold.learning.training.team import Team
from pointcloud_manifold.nn import (
    Augmentation,
    ContrastiveLoss,
    FoldingNetDecoder,
    FoldingNetEncoder,
    SharedMLPEncoder,
)
from pointcloud_manifold.nn.networks.layers import check_widths
from pointcloud_manifold.ops.runtime import dispatch

# Saved models are rebuilt from these names: what a name builds must never change.
_ENCODERS: dict[str, Any] = {"mlp": SharedMLPEncoder, "foldingnet": FoldingNetEncoder}


class EmbeddingBlueprint(Blueprint):
    """The layout of an embedding's networks. Without a decoder, `n_points` is zero."""

    @classmethod
    def of(cls, parameters: Mapping[str, Any], n_points: int, ambient_dim: int) -> Self:
        """Return the blueprint for the embedding's `parameters`, checked."""
        name = check_choice(parameters["architecture"], "architecture", _ENCODERS)
        own = own_parts(parameters)
        if "decoder" in own and not n_points:
            raise ValueError("reconstruction_weight must be positive to train a decoder, got 0")
        widths = check_widths(parameters["decoder_widths"], "decoder_widths", allow_empty=False)
        latent_dim = check_count(parameters["latent_dim"], "latent_dim")
        return cls(name, widths, latent_dim, n_points, ambient_dim, own)

    def _ours(self, generator: torch.Generator) -> dict[str, nn.Module]:
        sizes = (self.latent_dim, self.n_points, self.ambient_dim)
        encoder = _ENCODERS[self.architecture](*sizes[::2], generator=generator)
        if not self.n_points:
            return {"encoder": encoder, "decoder": nn.Identity()}
        decoder = FoldingNetDecoder(*sizes, widths=self.decoder_widths, generator=generator)
        return {"encoder": encoder, "decoder": decoder}


def mean_radius(clouds: Tensor) -> float:
    """Return the mean, over clouds ``(N, n, D)``, of the largest distance from their centroid."""
    chunks = (x.double() for x in clouds.split(max(1, 2**18 // clouds.shape[1])))
    radii = torch.cat([(x - x.mean(1, keepdim=True)).norm(dim=2).amax(1) for x in chunks])
    return float(radii.mean())


def papers_views(radius: float, dim: int, up_axis: int) -> Augmentation:
    """Return the augmentation of Katageri et al., for clouds of that `radius` and not of one."""
    return Augmentation(up_axis if dim == 3 else 2, dim in (2, 3), (0.8, 1.25), 0.01 * radius)


def known_classes(
    supervised: Any, y: Any, count: int, held: Any, held_labels: Any
) -> dict[str, Tensor | None]:
    """Return the classes that the loss uses, as indices."""
    check_flag(supervised, "supervised")
    known: dict[str, Tensor | None] = {"y": None, "validation_labels": None}
    needed = {"y": (y, count)} if supervised else {}
    if supervised and held is not None:
        needed["validation_labels"] = held_labels, len(as_data_set(held, "validation_clouds"))
    for name, (labels, size) in needed.items():
        if labels is None:
            raise ValueError(f"{name} must be the clouds' labels if supervised, got None")
        names, classes = np.unique(as_labels(labels, name, size), return_inverse=True)
        if name == "y" and len(names) < 2:
            raise ValueError(f"y must hold two classes or more, got only {names.tolist()}")
        known[name] = torch.from_numpy(classes)
    return known


def check_company(batch_size: int, clouds: Tensor, held: Tensor | None) -> None:
    """Refuse a run in which a cloud would be alone in its batch."""
    if min(batch_size, len(clouds)) < 2:
        raise ValueError(
            "batch_size and the number of training clouds must be at least 2, to have "
            f"clouds to tell apart, got {batch_size} and {len(clouds)}"
        )
    if held is not None and len(held) < 2:
        raise ValueError(
            "validation_clouds or validation_fraction must hold out at least 2 clouds, to "
            "have clouds to tell apart, got 1"
        )


class Contrast(Objective):
    """Tell clouds apart by the codes of two views, and perhaps decode the first to its cloud.

    The clouds are standardized: their unit `scale`, and `radius`, are in the data's units.
    `labels` holds those of the training clouds and of the held-out ones, if they are used.
    """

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
        share = step.team.share
        # All ranks draw for the whole batch, so their number changes nothing.
        views = [share(view) for view in self._views(clouds, step.generator)]
        labels = None if self.labels is None else share(self.labels[0][step.rows])
        loss, chamfer = self._losses(share(clouds), views, labels, step.rng)
        if chamfer is None:
            return step.record("loss", loss)
        step.record("chamfer", chamfer)
        return step.record("loss", torch.lerp(loss, chamfer, self.weight))

    def validate(self, clouds: Tensor, rows: Tensor) -> Tensor:
        """Return the loss, on the same views and directions each time."""
        seed = int(rows[0])
        with seeded_torch(seed, clouds.device):  # A user's augmentation may draw from torch's own.
            views = self._views(clouds, torch.Generator(clouds.device).manual_seed(seed))
        labels = None if self.labels is None else self.labels[1][rows]
        loss, chamfer = self._losses(clouds, views, labels, seed)
        return loss if chamfer is None else torch.lerp(loss, chamfer, self.weight)

    def validation_batches(self, count: int, batch_size: int, team: Team) -> Sequence[Tensor]:
        """Deal out whole batches, of mixed classes: a cloud's loss depends on its company."""
        rows = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        n_batches = min(math.ceil(count / batch_size), count // 2)  # A lone cloud's loss is zero.
        return rows.tensor_split(n_batches)[team.rank :: team.size]

    def synchronize(self, enabled: bool) -> None:
        """Say whether the loss and the encoder's normalization join the batches of all ranks."""
        for module in self.modules():
            if isinstance(module, ContrastiveLoss | SharedMLPEncoder):
                module.synchronize = enabled

    def _views(self, clouds: Tensor, generator: torch.Generator) -> list[Tensor]:
        return [self.augmentation(clouds * self.scale, generator) / self.scale for _ in range(2)]

    def _losses(
        self, clouds: Tensor, views: list[Tensor], labels: Tensor | None, draws: Any
    ) -> tuple[Tensor, Tensor | None]:
        first, second = self.encoder(torch.cat(views)).chunk(2)
        self.loss.temperature = self.settled["temperature"]
        loss = self.loss.unchecked(first, second, labels, draws)
        if not self.weight:
            return loss, None
        decoded = self.decoder(first.clone()).to(clouds.dtype)  # A user's may work in place.
        with dispatch.no_autocast():
            return loss, reconstruction_loss(decoded, clouds, 0) * (self.scale / self.radius) ** 2
