"""Two processes under DDP give the gradients of one process on the joined batch.

Run as a script, this file is the first rank, and starts the second. Being a fresh process, it also
checks that the regularizer loads neither geomstats nor Lightning.
"""

import datetime
import importlib
import itertools
import multiprocessing
import subprocess
import sys
import warnings

import torch
from torch import distributed, nn

from pointcloud_manifold.nn import DGCNNEncoder, IsometricRegularizer

CASES = list(itertools.product(["full", "probe", "relaxed"], [True, False]))
SHARES = [slice(0, 5), slice(5, 8)]


def gradients(form, in_one_module, rank=None):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        encoder, inputs = nn.Linear(4, 5).double(), torch.randn(8, 4, dtype=torch.float64)
        layers = [nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 30), nn.Unflatten(1, (10, 3))]
        decoder = nn.Sequential(*layers).double()
        normalized = nn.Sequential(nn.BatchNorm1d(5, affine=False).double(), decoder)
    # The first rank's seed decides.
    regularizer = IsometricRegularizer(0.3, form=form, random_state=rank or 0)
    model = nn.ModuleList([encoder, decoder])
    wrap = (lambda module: module) if rank is None else nn.parallel.DistributedDataParallel

    def loss(rows):
        codes = encoder(rows)
        # DDP averages over the ranks, so each scales its sum to stand for the whole batch.
        error = decoder(codes).square().sum() / (8 if rank is None else 4)
        return error + regularizer(decoder, codes) + regularizer(normalized, codes)

    if in_one_module:
        model.forward = loss
        loss = wrap(model)
    else:
        encoder, decoder = wrap(encoder), wrap(decoder)
    for _ in range(2):
        loss(inputs if rank is None else inputs[SHARES[rank]]).backward()
    if rank == 0:  # One rank alone may look at the distortion.
        with torch.no_grad():
            regularizer(model[1], model[0](inputs))
    return [weights.grad for weights in model.parameters()]


def conditional_gradients(rank=None):
    """Each rank pads its sets to another length, so they could not be sent to the other."""
    weights = torch.linspace(-1, 1, 8, dtype=torch.float64).view(2, 4).requires_grad_()
    rows = torch.arange(8) if rank is None else torch.arange(4 * rank, 4 * rank + 4)
    codes, sets = (rows[:, None] * weights.flatten()).sin().split([2, 6], 1)
    context = nn.functional.pad(sets, (0, rank or 0)), rows % 2 == 0

    def decoder(z, c):
        shift = (c[0].sum(1) + c[1])[:, None] + torch.rand(len(z), 4)
        return (z @ weights + shift).tanh()[:, :, None]

    regularizer = IsometricRegularizer(metric="euclidean", random_state=rank or 0)
    (gradient,) = torch.autograd.grad(regularizer(decoder, codes, context=context), weights)
    if rank is not None:
        distributed.all_reduce(gradient.div_(2))
    return gradient


def normalized_codes(rank=None):
    """Our encoders' synchronized batch normalization joins the batches in the same way."""
    seeded = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    encoder = DGCNNEncoder(6, k=5, edge_widths=(12, 40), head_widths=(), batch_norm=True, **seeded)
    clouds = torch.randn(8, 20, 3, **seeded)
    if rank is None:
        return encoder(clouds).detach(), encoder.state_dict()
    encoder, shares = nn.SyncBatchNorm.convert_sync_batchnorm(encoder), [None, None]
    distributed.all_gather_object(shares, encoder(clouds[SHARES[rank]]).detach())
    return torch.cat(shares), encoder.state_dict()


def all_results(rank=None):
    plain = [gradients(*case, rank) for case in CASES]
    return [*plain, conditional_gradients(rank), normalized_codes(rank)]


def test_two_ranks_give_the_gradients_of_one_process(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path], check=True, timeout=240)
    expected = all_results()
    for rank in range(2):
        found = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)


def run(rank, folder):
    options = {"rank": rank, "world_size": 2, "timeout": datetime.timedelta(seconds=120)}
    distributed.init_process_group("gloo", f"file://{folder}/store", **options)
    torch.save(all_results(rank), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        IsometricRegularizer(1.0)(lambda z: z[:, None], torch.rand(4, 2))
    assert not {"geomstats", "lightning"} & set(sys.modules)
    importlib.import_module("torch._dynamo")  # DDP takes seconds over it: do so once for both.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    second = context.Process(target=run, args=(1, sys.argv[1]), daemon=True)
    second.start()
    run(0, sys.argv[1])
    second.join()
    assert second.exitcode == 0
