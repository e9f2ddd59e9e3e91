"""exp, transport and means, on surfaces with closed forms."""

import geomstats.backend as gs
import numpy as np
import pytest
import torch

import pointcloud_manifold as pcm
from tests.surfaces import FoldedPlane, Sphere, WarpedSpace, latent_space


def push(embed, points, vectors):
    points, vectors = np.asarray(points), np.asarray(vectors)
    return (embed(points + 1e-6 * vectors) - embed(points - 1e-6 * vectors)) / 2e-6


def draw(surface, count, size=0.5):
    return np.random.default_rng(0).uniform(-size, size, (3, count, surface.dim))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1.0, 1e-6])
def test_exp_follows_great_circles_both_ways(dtype, scale):
    surface = Sphere(dtype)
    metric, (a, v, _) = latent_space(surface).metric, draw(surface, 6)
    v = scale * v
    x, u = surface.image(a), scale * push(surface.image, a, v / scale)
    speed = np.linalg.norm(u, axis=1, keepdims=True)
    times = [-0.5, 0.0, 0.3, 1.0]
    path = metric.geodesic(gs.array(a), initial_tangent_vec=gs.array(v))(times)
    np.testing.assert_allclose(path[:, -1], metric.exp(v, a), atol=1e-12)
    for column, t in enumerate(times):
        expected = np.cos(t * speed) * x + np.sin(t * speed) * u / speed
        np.testing.assert_allclose(surface.image(path[:, column]), expected, atol=2e-3 * scale)
    np.testing.assert_allclose(metric.log(path[:, -1], a), v, atol=2e-3 * scale)
    np.testing.assert_array_equal(metric.exp(0 * v, a), a)


def test_exp_is_refracted_at_kinks():
    surface = FoldedPlane()
    metric, (a, v, _) = latent_space(surface).metric, draw(surface, 12, size=1.0)
    v = np.asarray(metric.normalize(v, a))
    expected = surface.unfold(a) + push(surface.unfold, a, v)
    np.testing.assert_allclose(surface.unfold(np.asarray(metric.exp(v, a))), expected, atol=2e-3)


def test_exp_and_transport_cross_many_kinks():
    """A ReLU network onto all clouds only changes their coordinates."""
    rng, cloud = np.random.default_rng(0), np.array([[0, 0], [1.1, 0.1], [0.4, 1]])
    first, bias, second = (torch.tensor(rng.normal(size=x)) for x in [(6, 200), 200, (200, 6)])

    def decoder(z):
        bends = ((z @ first + bias / 3).relu() - (bias / 3).relu()) @ second / 120
        return torch.from_numpy(cloud) + (z + bends).view(-1, 3, 2)

    space = pcm.PointCloudStatisticalManifold(3, 2, 0.5)
    latent, a, (v, w) = pcm.LatentSpace(decoder, 6, space), np.zeros(6), rng.normal(size=(2, 6)) / 4

    def image(z):
        return np.asarray(latent.decode(z))

    end, direction = latent.metric.exp(v, a), push(image, a, v)
    assert ((torch.as_tensor(end) @ first + bias / 3) * bias < 0).sum() >= 50
    np.testing.assert_allclose(image(end), space.metric.exp(direction, cloud), atol=2e-3)
    expected = space.metric.parallel_transport(push(image, a, w), cloud, direction)
    carried = latent.metric.parallel_transport(w, a, v)
    np.testing.assert_allclose(push(image, end, carried), expected, atol=3e-3)


def test_a_shot_out_of_the_domain_raises():
    latent = pcm.LatentSpace(
        lambda z: z.sqrt()[:, None], 1, pcm.PointCloudStatisticalManifold(1, 1, 1.0)
    )
    with pytest.raises(pcm.ConvergenceError, match="leaves the metric's domain"):
        latent.equip_with_metric(pull_back="euclidean").metric.exp([-3.0], [1.0])


@pytest.mark.parametrize("given", ["direction", "end_point"])
def test_transport_in_flat_space_keeps_the_image(given):
    surface = WarpedSpace(torch.float32)
    metric, (a, v, w) = latent_space(surface).metric, draw(surface, 5)
    v[0], w[1] = 0, 0
    end = metric.exp(v, a)
    carried = metric.parallel_transport(w, a, **{given: v if given == "direction" else end})
    np.testing.assert_allclose(
        push(surface.image, end, carried), push(surface.image, a, w), atol=3e-3
    )


def test_transport_on_the_sphere():
    surface = Sphere()
    metric, (a, b, w) = latent_space(surface).metric, draw(surface, 5, size=0.8)
    x, y, u = surface.image(a), surface.image(b), push(surface.image, a, w)
    expected = u - (x + y) * ((u * y).sum(1) / (1 + (x * y).sum(1)))[:, None]
    carried = metric.parallel_transport(w, a, end_point=b)
    np.testing.assert_allclose(push(surface.image, b, carried), expected, atol=5e-3)
    with pytest.raises(ValueError, match="either a direction or an end_point"):
        metric.parallel_transport(w, a)


def test_the_mean_in_flat_space_is_the_weighted_average():
    surface, weights = WarpedSpace(), np.arange(9.0)
    metric, points = latent_space(surface).metric, draw(surface, 9, size=1.0)[0]
    mean = metric.frechet_mean(points, weights)
    expected = np.average(surface.image(points), 0, weights)
    np.testing.assert_allclose(surface.image(mean[None])[0], expected, atol=3e-3)
    np.testing.assert_array_equal(metric.frechet_mean(points[:1]), points[0])
    with pytest.raises(ValueError, match="none negative"):
        metric.frechet_mean(points, -weights)


def test_the_logs_cancel_at_the_mean_on_the_sphere():
    surface = Sphere()
    points = draw(surface, 10, size=0.6)[0] + 0.5
    mean = np.asarray(latent_space(surface).metric.frechet_mean(points))[None]
    x, y, angle = (
        surface.image(mean),
        surface.image(points),
        surface.distance(points, mean)[:, None],
    )
    np.testing.assert_allclose(
        (angle * (y - np.cos(angle) * x) / np.sin(angle)).mean(0), 0, atol=3e-3
    )


@pytest.mark.skipif("pytorch" not in gs.__name__, reason="needs the pytorch backend")
def test_exp_has_a_gradient_and_log_says_that_it_has_none():
    surface = Sphere()
    metric, (a, v, c) = latent_space(surface).metric, draw(surface, 3)
    v[0] = 0
    inputs = [torch.tensor(x, requires_grad=True) for x in (v, a)]
    gradients = torch.autograd.grad(metric.exp(*inputs), inputs, torch.tensor(c))
    for gradient, (dv, da) in zip(gradients, [(1e-4 * c, 0), (0, 1e-4 * c)], strict=True):
        slope = (metric.exp(v + dv, a + da) - metric.exp(v - dv, a - da)).numpy() / 2e-4
        np.testing.assert_allclose((gradient.numpy() * c).sum(1), (slope * c).sum(1), atol=1e-3)
    with pytest.raises(NotImplementedError, match="only dist and exp"):
        metric.log(*inputs).sum().backward()


@pytest.mark.skipif("pytorch" not in gs.__name__, reason="needs the pytorch backend")
def test_the_gradient_of_exp_through_a_singular_float32_decoder():
    rng = np.random.default_rng(0)
    weights, (a, v) = rng.normal(size=(200, 2)) / 14, rng.normal(size=(2, 200)) / 2
    matrix, space = torch.tensor(weights).float(), pcm.PointCloudStatisticalManifold(1, 2, 1.0)
    latent = pcm.LatentSpace(lambda z: (z.float() @ matrix).sinh()[:, None], 200, space)
    vector = torch.tensor(v, requires_grad=True)
    # The image is flat, so the end's cloud is linear in the vector.
    (gradient,) = torch.autograd.grad(latent.decode(latent.metric.exp(vector, a)).sum(), vector)
    np.testing.assert_allclose(gradient, weights @ np.cosh(a @ weights), atol=3e-3)


def test_a_shot_past_the_end_of_the_chart_raises():
    def hemisphere(z):
        return torch.nn.functional.normalize(torch.cat([z, 1 + 0 * z], 1))[:, None]

    latent = pcm.LatentSpace(hemisphere, 1, pcm.PointCloudStatisticalManifold(1, 2, 1.0))
    with pytest.raises(pcm.ConvergenceError, match="leaves the metric's domain"):
        latent.metric.exp([5.0], [0.0])
