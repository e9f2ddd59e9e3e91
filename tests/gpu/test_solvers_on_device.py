"""Latent geodesics on a GPU. The solver is called directly, so that geomstats is not needed."""

import copy
import warnings

import pytest
import torch
from torch import nn

from pointcloud_manifold.decoders.decoder import Decoder
from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.solvers import SecantSolver, Status

N_POINTS = 128


class Folding(nn.Module):
    """A decoder of convolutions, which CUDA computes in TF32 by default."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.register_buffer("grid", torch.rand(1, 2, N_POINTS) * 2 - 1)
            layers = [nn.Conv1d(4, 64, 1), nn.Tanh(), nn.Conv1d(64, 64, 1), nn.Tanh()]
            self.fold = nn.Sequential(*layers, nn.Conv1d(64, 3, 1))

    def forward(self, z):
        codes = z[:, :, None].expand(-1, -1, N_POINTS)
        return 4 * self.fold(torch.cat([codes, self.grid.expand(len(z), -1, -1)], 1)).mT


def solve(decoder, device):
    wrapped = Decoder(copy.deepcopy(decoder).to(device), 2, (N_POINTS, 3))
    metric = Pullback(wrapped, FisherForm(N_POINTS, 3, 0.05))
    pair = torch.tensor([[[0.3, -0.4]], [[-0.5, 0.4]]], dtype=torch.float64, device=device)
    return lambda: SecantSolver().solve(metric, *pair)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_latent_geodesic_is_that_of_the_cpu(cuda_target, monkeypatch, precision):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    with cuda_target.selected():
        found = solve(Folding(), "cuda")()
    assert found.status.item() == Status.CONVERGED
    assert found.length.item() == pytest.approx(solve(Folding(), "cpu")().length.item(), rel=1e-3)


@pytest.mark.parametrize("cuda_target", ["cuda_triton"], indirect=True)
def test_a_latent_geodesic_waits_once_an_iteration(cuda_target):
    job = solve(Folding(), "cuda")
    with cuda_target.selected():
        job()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = job()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{x.filename}:{x.lineno}" for x in caught if "synchronizing CUDA" in str(x.message)]
    # The rest are for checking the inputs, choosing the first path, and changing the time grid.
    assert len(waits) <= result.iterations.item() + 20, sorted(waits)
