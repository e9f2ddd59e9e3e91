"""Many directions at once, which the CPU serves from the metric's sparse matrix."""

import tracemalloc

import numpy as np
import pytest
import torch

from pointcloud_manifold import fisher
from pointcloud_manifold.fisher.form import FisherForm
from tests.reference import fisher_gram


def draw(dim, n_points, n_directions=50):
    """Return two clouds, with a repeated point and a stray one, and directions at each."""
    rng = np.random.default_rng(dim)
    clouds = rng.uniform(0, 3 * n_points ** (1 / dim), (2, n_points, dim))
    clouds[:, 1], clouds[0, 2] = clouds[:, 0], -12
    return torch.tensor(clouds), torch.tensor(rng.normal(size=(2, n_directions, n_points, dim)))


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_a_gram_matrix_meets_rtol(dim):
    clouds, vectors = draw(dim, 40)
    vectors[:, 0], vectors[:, 1] = 0, 0
    vectors[:, 1, 5] = 1  # One point moves alone.
    found = fisher.gram_matrix(vectors.float(), clouds.float(), 1.0)
    expected = np.asarray(fisher_gram(vectors[0].numpy(), clouds[0].numpy(), 1.0, 0.5, 6.0))
    norms = np.sqrt(expected.diagonal())
    assert found.dtype == torch.float32
    assert (abs(found[0].numpy() - expected) <= 5e-3 * np.outer(norms, norms)).all()


@pytest.mark.parametrize(("dim", "n_points"), [(1, 70), (2, 70), (3, 40), (3, 130)])
def test_all_products_on_one_lattice_agree_to_rounding(dim, n_points):
    clouds, vectors = draw(dim, n_points)
    covariance = np.diag([1.0, 0.7, 1.3][:dim]) + 0.2
    form = FisherForm(n_points, dim, covariance).fixed()
    images, rows = form.apply(clouds, vectors), vectors.flatten(2)
    torch.testing.assert_close(form.gram(clouds, vectors), rows @ images.flatten(2).mT)
    torch.testing.assert_close(form.operator(clouds, 100)(vectors[:, 0]), images[:, 0])
    torch.testing.assert_close(rows @ form.matrix(clouds), images.flatten(2))


def test_many_directions_keep_their_gradients():
    clouds, vectors = draw(2, 40)
    form, slope = FisherForm(40, 2, 1.0).fixed(), clouds.sin()
    ends = (form.gram(clouds + t * slope, vectors).sum() for t in (1e-6, -1e-6))
    expected = torch.sub(*ends) / 2e-6
    (gradient,) = torch.autograd.grad(form.gram(clouds.requires_grad_(), vectors).sum(), clouds)
    torch.testing.assert_close((gradient * slope).sum(), expected, atol=0, rtol=1e-5)


def test_a_small_dense_part_of_a_cloud_takes_no_memory_for_its_pairs():
    rng = np.random.default_rng(0)
    cloud = rng.uniform(0, 1e4, (8000, 2))
    cloud[1::3] = rng.normal(size=(2667, 2))  # An even sample of 16 points misses these.
    vectors = torch.tensor(rng.normal(size=(32, *cloud.shape)))
    fisher.gram_matrix(vectors[:2], torch.tensor(cloud), 1.0)  # This may compile.
    tracemalloc.start()
    fisher.gram_matrix(vectors, torch.tensor(cloud), 1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
