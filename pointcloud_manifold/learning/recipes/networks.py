"""Build an estimator's networks, for training or for saved weights."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import check_choice, check_count
from pointcloud_manifold.learning.recipes.initial_weights import initialize_weights
from pointcloud_manifold.learning.training.objective import seeded_torch
from pointcloud_manifold.learning.training.run import Run
from pointcloud_manifold.nn import ARCHITECTURES
from pointcloud_manifold.nn.networks.architectures import NETWORKS
from pointcloud_manifold.nn.networks.layers import check_widths

DEFAULT_WIDTHS = (256, 512)
#: The architectures that take `decoder_widths`.
_WITH_WIDTHS = ("smooth-pointnet", "pointnet")


class NetworkSpec(NamedTuple):
    """All that is needed to build an autoencoder's networks again.

    Saved models hold these fields, so what an `architecture` builds must never change. `own` names
    the networks that the user brings. Without a decoder, `n_points` is zero.
    """

    architecture: str
    decoder_widths: list[int]
    latent_dim: int
    n_points: int
    ambient_dim: int
    own: list[str]

    @classmethod
    def of(cls, parameters: Mapping[str, Any], n_points: int, ambient_dim: int) -> Self:
        """Return the specification for an estimator's `parameters`, checked."""
        own = [part for part in ("encoder", "decoder") if parameters[part] is not None]
        for part in own:
            if not isinstance(parameters[part], nn.Module):
                raise ValueError(f"{part} must be None or a torch module, got {parameters[part]!r}")
        widths = check_widths(parameters["decoder_widths"], "decoder_widths")
        latent_dim = check_count(parameters["latent_dim"], "latent_dim")
        spec = cls(parameters["architecture"], widths, latent_dim, n_points, ambient_dim, own)
        spec._check()
        return spec

    def _check(self) -> None:
        name = check_choice(self.architecture, "architecture", ARCHITECTURES)
        uses_widths = name in _WITH_WIDTHS and "decoder" not in self.own
        if tuple(self.decoder_widths) != DEFAULT_WIDTHS and not uses_widths:
            raise ValueError(
                "decoder_widths is for the decoders of 'smooth-pointnet' and 'pointnet' alone, got "
                f"{self.decoder_widths} with "
                f"{'your own decoder' if 'decoder' in self.own else repr(name)}"
            )

    def _built_in(self, generator: torch.Generator) -> dict[str, nn.Module]:
        """Return at least those networks that the user does not bring."""
        sizes = (self.latent_dim, self.n_points, self.ambient_dim)
        make_encoder, make_decoder = NETWORKS[self.architecture]
        has_widths = self.architecture in _WITH_WIDTHS
        options = {"widths": self.decoder_widths} if has_widths else {}
        networks: dict[str, nn.Module] = {}
        # The batches' order is drawn after these weights, so resumed runs need the same draws.
        if has_widths or len(self.own) < 2:
            networks["encoder"] = make_encoder(*sizes[::2], generator=generator)
            if not (has_widths and "decoder" in self.own):
                networks["decoder"] = make_decoder(*sizes, **options, generator=generator)
        return networks

    def build(
        self, modules: Mapping[str, Any], dtype: torch.dtype, generator: torch.Generator
    ) -> tuple[nn.Module, nn.Module]:
        """Return a new encoder and decoder on the CPU; the user's `modules` are copied."""
        # One copy of both keeps the weights that they share tied.
        own = copy.deepcopy({part: modules[part] for part in self.own})
        networks = self._built_in(generator) | own
        for network in networks.values():
            network.to("cpu", dtype).zero_grad()
        return networks["encoder"], networks["decoder"]

    @torch.no_grad()
    def start(
        self, modules: Mapping[str, Any], run: Run
    ) -> tuple[tuple[nn.Module, nn.Module], int]:
        """Return the initial networks for a standardized `run`, and the size of a decoded cloud."""
        encoder, decoder = self.build(modules, run.config.dtype, run.generator)
        for part, network in (("encoder", encoder), ("decoder", decoder)):
            if part not in self.own:
                initialize_weights(network, run.clouds, run.generator)
        size = self.n_points
        # A user's networks are tried out, also on a batch of one: a stray squeeze() would otherwise
        # fail only after training.
        for batch in (run.clouds[:2], run.clouds[:1]) if self.own else ():
            with seeded_torch(run.seed, batch.device):  # Lazy layers draw their weights here.
                codes = _try(encoder, "encoder", batch.clone(), (len(batch), self.latent_dim))
                if self.n_points:
                    shape = (len(batch), "n_points", self.ambient_dim)
                    size = _try(decoder, "decoder", codes, shape).shape[1]
        return (encoder, decoder), size


def _try(network: nn.Module, name: str, inputs: Tensor, expected: tuple[Any, ...]) -> Tensor:
    """Return the output, if it has the `expected` shape, in which text stands for any size."""
    task = f"{name} must map a batch of shape {tuple(inputs.shape)} to one of shape {expected}"
    try:
        output = network.eval()(inputs)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{task}, but failed: {error}") from error
    found = tuple(output.shape) if isinstance(output, Tensor) else ()
    if len(found) != len(expected) or not all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(found, expected, strict=True)
    ):
        raise ValueError(f"{task}, got {found or type(output).__name__}")
    return output


def check_module_argument(module: Any, name: str, was_own: bool) -> None:
    """Refuse a ``load`` that lacks a module that was the user's own, or has one that was not."""
    if isinstance(module, nn.Module) != was_own:
        expected = "your own module" if was_own else "None, as it was not your own"
        raise ValueError(f"{name} must be {expected}, got {module!r}")


def load_weights(network: nn.Module, name: str, state: Mapping[str, Tensor]) -> None:
    """Give `network` its saved `state`, in the precision that it was saved in."""
    is_double = any(value.dtype == torch.float64 for value in state.values())
    try:
        network.to("cpu", torch.float64 if is_double else torch.float32).load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{name} does not fit the saved weights: {error}") from error
