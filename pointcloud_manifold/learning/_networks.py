"""Build an estimator's networks, for training or for saved weights."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import check_choice, check_count
from pointcloud_manifold.learning.tensor_file import with_prefix
from pointcloud_manifold.learning.training.objective import seeded_torch
from pointcloud_manifold.nn import ARCHITECTURES, MLPDecoder, PointNetEncoder, make_networks
from pointcloud_manifold.nn.networks.layers import check_widths

DEFAULT_WIDTHS = (256, 512)


class Blueprint(NamedTuple):
    """All that the networks' layout depends on. `own` names those that the user brings."""

    architecture: str
    decoder_widths: list[int]
    latent_dim: int
    n_points: int
    ambient_dim: int
    own: list[str]

    @classmethod
    def of(cls, parameters: Mapping[str, Any], n_points: int, ambient_dim: int) -> Self:
        """Return the blueprint for the autoencoder's `parameters`, checked."""
        name = check_choice(parameters["architecture"], "architecture", ARCHITECTURES)
        own = own_parts(parameters)
        widths = check_widths(parameters["decoder_widths"], "decoder_widths")
        if tuple(widths) != DEFAULT_WIDTHS and (name != "pointnet" or "decoder" in own):
            raise ValueError(
                f"decoder_widths is for the decoder of architecture='pointnet' alone, got {widths} "
                f"with {'your own decoder' if 'decoder' in own else repr(name)}"
            )
        latent_dim = check_count(parameters["latent_dim"], "latent_dim")
        return cls(name, widths, latent_dim, n_points, ambient_dim, own)

    def build(
        self, modules: Mapping[str, Any], dtype: torch.dtype, generator: torch.Generator
    ) -> tuple[nn.Module, nn.Module]:
        """Return a new encoder and decoder on the CPU; the user's `modules` are copied."""
        networks = self._ours(generator)
        # One copy of both keeps the weights that they share tied.
        networks |= copy.deepcopy({part: modules[part] for part in self.own})
        for network in networks.values():
            network.to("cpu", dtype).zero_grad()
        return networks["encoder"], networks["decoder"]

    def _ours(self, generator: torch.Generator) -> dict[str, nn.Module]:
        """Return at least those networks that are not the user's own."""
        sizes = (self.latent_dim, self.n_points, self.ambient_dim)
        networks: dict[str, nn.Module] = {}
        if self.architecture == "pointnet":
            networks["encoder"] = PointNetEncoder(*sizes[::2], generator=generator)
            if "decoder" not in self.own:
                widths = self.decoder_widths
                networks["decoder"] = MLPDecoder(*sizes, widths=widths, generator=generator)
        elif len(self.own) < 2:
            built = make_networks(self.architecture, *sizes, generator=generator)
            networks["encoder"], networks["decoder"] = built
        return networks

    def restore(
        self, modules: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> tuple[nn.Module, nn.Module]:
        """Return the networks with the `tensors` named "encoder/..." and "decoder/..."."""
        states = {part: with_prefix(f"{part}/", tensors) for part in ("encoder", "decoder")}
        for part in states:
            check_given_again(modules[part], part, part in self.own)
        dtype = saved_dtype(x for state in states.values() for x in state.values())
        networks = self.build(modules, dtype, torch.Generator())
        for (part, state), network in zip(states.items(), networks, strict=True):
            load_weights(network, part, state)
        return networks

    @torch.no_grad()
    def try_out(self, encoder: nn.Module, decoder: nn.Module, clouds: Tensor, seed: int) -> int:
        """Check a user's networks on a few of `clouds`, and return a decoded cloud's size."""
        if not self.own:
            return self.n_points
        with seeded_torch(seed, clouds.device):  # Lazy layers draw their weights here.
            size = self._try_batch(encoder, decoder, clouds[:2].clone())
            # The last batch of validation or of transform may be one cloud, which squeeze() spoils.
            self._try_batch(encoder, decoder, clouds[:1].clone())
        return size

    def _try_batch(self, encoder: nn.Module, decoder: nn.Module, clouds: Tensor) -> int:
        codes = _called(encoder, clouds, "encoder failed on clouds (batch, n_points, D)")
        if _shape(codes) != (len(clouds), self.latent_dim):
            raise ValueError(
                f"encoder must map clouds {_shape(clouds)} to codes (batch, latent_dim) = "
                f"{(len(clouds), self.latent_dim)}, got {_shape(codes)}"
            )
        if not self.n_points:
            return 0
        decoded = _called(decoder, codes, "decoder failed on codes (batch, latent_dim)")
        shape = _shape(decoded)
        if len(shape) != 3 or shape[::2] != (len(clouds), self.ambient_dim) or not shape[1]:
            raise ValueError(
                f"decoder must map codes {_shape(codes)} to clouds "
                f"({len(clouds)}, n_points, {self.ambient_dim}), got {shape}"
            )
        return decoded.shape[1]


def own_parts(parameters: Mapping[str, Any]) -> list[str]:
    """Return the names of the networks that the user brings."""
    own = [part for part in ("encoder", "decoder") if parameters[part] is not None]
    for part in own:
        if not isinstance(parameters[part], nn.Module):
            raise ValueError(f"{part} must be None or a torch module, got {parameters[part]!r}")
    return own


def check_given_again(module: Any, name: str, own: bool) -> None:
    """Refuse a load that lacks a module that was the user's `own`, or has one that was not."""
    if isinstance(module, nn.Module) != own:
        expected = "your own module" if own else "None, as it was not your own"
        raise ValueError(f"{name} must be {expected}, got {module!r}")


def saved_dtype(weights: Iterable[Tensor]) -> torch.dtype:
    """Return the precision of the networks that had these `weights`."""
    return torch.float64 if any(x.dtype == torch.float64 for x in weights) else torch.float32


def load_weights(network: nn.Module, name: str, state: Mapping[str, Tensor]) -> None:
    """Give `network` its saved `state`."""
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{name} does not fit the saved weights: {error}") from error


def _called(network: nn.Module, rows: Tensor, failure: str) -> Any:
    try:
        return network.eval()(rows)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{failure} = {_shape(rows)}: {error}") from error


def _shape(value: Any) -> tuple[int, ...] | str:
    return tuple(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
