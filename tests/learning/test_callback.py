import copy

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import pointcloud_manifold as pcm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
SIGMA, WEIGHT = 0.3, 0.5
BATCHES = list(torch.from_numpy(np.random.default_rng(0).normal(size=(4, 6, 10, 3))).float())


class Autoencoder(lightning.LightningModule):
    def __init__(self, dim=2, by_hand=False):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(30, dim))
            layers = [nn.Linear(dim, 16), nn.Tanh(), nn.Linear(16, 30), nn.Unflatten(1, (10, 3))]
            self.decoder = nn.Sequential(*layers)
        self.by_hand = by_hand

    def training_step(self, clouds):
        codes = self.encoder(clouds)
        loss = pcm.distances.chamfer(self.decoder(codes), clouds).mean()
        if self.by_hand:
            regularizer = pcm.nn.IsometricRegularizer(SIGMA, mixup=None)
            loss = loss + WEIGHT * regularizer(self.decoder, codes)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(module, *callbacks, max_epochs=1, checkpoint=None, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=max_epochs,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(BATCHES, None), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"accumulate_grad_batches": 2},
        lambda: {"precision": "bf16-mixed"},
        lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 16.0))},
    ],
    ids=["plain", "accumulated", "autocast", "scaled"],
)
def test_the_callback_trains_as_the_term_added_by_hand_does(options):
    module, by_hand, plain = Autoencoder(), Autoencoder(by_hand=True), Autoencoder()
    fit(module, pcm.learning.IsometricCallback(SIGMA, WEIGHT, mixup=None), **options())
    fit(by_hand, **options())
    fit(plain, **options())
    torch.testing.assert_close(module.state_dict(), by_hand.state_dict(), rtol=0, atol=1e-4)
    assert (module.decoder[0].weight - plain.decoder[0].weight).abs().max() > 1e-2
    assert not module.decoder._forward_pre_hooks


class ConditionalDecoder(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, partial, z, *, gain, **options):
        assert options["mask"] is None
        return self.layers(gain * z + partial.mean(1)[:, :1] + options["shift"])


class Completion(Autoencoder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.decoder = ConditionalDecoder(self.decoder)

    def training_step(self, clouds):
        def decode(z, c):
            return self.decoder(c[0], z, gain=2.0, mask=None, shift=c[1])

        codes, context = self.encoder(clouds), (clouds[:, :3], clouds[:, 3, :1])
        loss = pcm.distances.chamfer(decode(codes, context), clouds).mean()
        if self.by_hand:
            regularizer = pcm.nn.IsometricRegularizer(SIGMA, mixup=None)
            loss = loss + WEIGHT * regularizer(decode, codes, context=context)
        return loss


def test_the_named_arguments_of_a_decoder_are_its_context():
    def callback(**options):
        return pcm.learning.IsometricCallback(SIGMA, WEIGHT, mixup=None, **options)

    module, by_hand = Completion(), Completion(by_hand=True)
    fit(module, callback(context=["partial", "shift"]))
    fit(by_hand)
    torch.testing.assert_close(module.state_dict(), by_hand.state_dict(), rtol=0, atol=1e-4)
    logged = fit(Completion(6), callback(context=["partial", "shift", "gain"])).callback_metrics
    assert 1 < logged["isometry/condition_number"] < np.inf
    with pytest.raises(ValueError, match=r"context= must name.*'partial', 'z', 'shift'"):
        fit(Completion(), callback(context="partial"))
    with pytest.raises(ValueError, match=r"given \['input'\], and context is \['labels'\]"):
        fit(Autoencoder(), callback(context="labels"))
    with pytest.raises(ValueError, match=r"context must be the names.*got Tensor"):
        callback(context=torch.arange(6))


def test_a_compiled_module_trains_alike():
    modules = [Autoencoder(), Autoencoder()]
    modules[1].decoder.compile(backend="aot_eager")
    for module in modules:
        fit(module, pcm.learning.IsometricCallback(SIGMA, random_state=0))
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict())


@pytest.mark.parametrize("dim", [2, 6])
def test_it_logs_distortion_and_condition_number(dim):
    module, callback = Autoencoder(dim), pcm.learning.IsometricCallback(SIGMA, mixup=None)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=0.0)
    logged = fit(module, callback).callback_metrics
    codes = module.encoder(BATCHES[-1])
    full = pcm.nn.IsometricRegularizer(SIGMA, form="full", mixup=None)
    full(module.decoder, codes if dim == 2 else codes[:1])
    assert torch.isclose(logged["isometry/condition_number"], full.condition_number, rtol=1e-4)
    assert logged["isometry/distortion"] == callback.regularizer.distortion > 0


def test_it_logs_on_the_modules_device():
    """The condition number is found on the CPU, where NCCL could not reduce it."""
    devices = {}

    class Elsewhere(Autoencoder):
        device = torch.device("meta")

        def log(self, name, value, **options):
            devices[name] = value.device

    fit(Elsewhere(), pcm.learning.IsometricCallback(SIGMA))
    assert devices["isometry/condition_number"] == Elsewhere.device


def test_a_resumed_run_goes_on_in_the_same_random_stream(tmp_path):
    whole, resumed = Autoencoder(6), Autoencoder(6)
    callback = pcm.learning.IsometricCallback(SIGMA, random_state=0)
    fit(whole, copy.deepcopy(callback), max_epochs=2)
    fit(Autoencoder(6), callback).save_checkpoint(tmp_path / "half.ckpt")
    other = pcm.learning.IsometricCallback(SIGMA, random_state=1)
    fit(resumed, other, max_epochs=2, checkpoint=tmp_path / "half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_module_that_it_cannot_serve_is_named():
    with pytest.raises(ValueError, match="it has 'encoder', 'decoder'"):
        fit(Autoencoder(), pcm.learning.IsometricCallback(SIGMA, decoder="generator"))
    module = Autoencoder()
    module.unused = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="must call 'unused'"):
        fit(module, pcm.learning.IsometricCallback(SIGMA, decoder="unused"))
    assert not module.unused._forward_pre_hooks
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="needs automatic optimization"):
        fit(module, pcm.learning.IsometricCallback(SIGMA))
