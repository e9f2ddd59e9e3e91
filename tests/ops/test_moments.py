import torch

from pointcloud_manifold.ops.layers.moments import mean_and_covariance
from pointcloud_manifold.ops.runtime import blocks


def test_they_are_torchs_own_with_all_derivatives(path, monkeypatch):
    monkeypatch.setattr(blocks, "CACHED", 12)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(11, 3, dtype=torch.float64, generator=generator).add(5).requires_grad_()
    torch.testing.assert_close(mean_and_covariance(rows), (rows.mean(0), rows.T.cov(correction=0)))
    assert torch.autograd.gradcheck(mean_and_covariance, [rows], check_forward_ad=True)
    assert torch.autograd.gradgradcheck(mean_and_covariance, [rows])
