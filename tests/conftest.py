import pytest
import torch

from pointcloud_manifold.ops.runtime import dispatch


@pytest.fixture
def use_torch_path(monkeypatch):
    """A function that sends CPU tensors down the torch path of other devices, from then on."""

    def switch():
        monkeypatch.setattr(dispatch, "uses_numba", lambda tensor: False)
        monkeypatch.setattr(dispatch, "may_wait", lambda tensor: False)

    return switch


@pytest.fixture(params=["numba", "torch"])
def path(request, use_torch_path):
    """Run the test once on each implementation; the kernels get at least two threads."""
    n_threads = torch.get_num_threads()
    if request.param == "torch":
        use_torch_path()
    else:
        torch.set_num_threads(max(2, n_threads))
    yield request.param
    torch.set_num_threads(n_threads)
