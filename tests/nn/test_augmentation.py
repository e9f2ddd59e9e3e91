import numpy as np
import pytest
import torch
from scipy import stats

from pointcloud_manifold.nn import Augmentation


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def clouds_of(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=seeded(9))


@pytest.mark.parametrize(("dim", "up_axis"), [(3, 0), (3, 1), (3, 2), (2, 2)])
def test_each_cloud_turns_rigidly_by_a_uniform_angle(dim, up_axis):
    clouds = clouds_of(400, 6, dim)
    turned = Augmentation(up_axis)(clouds, seeded())
    a, b = (axis for axis in range(dim) if axis != up_axis)
    ratios = (turned[..., a] + 1j * turned[..., b]) / (clouds[..., a] + 1j * clouds[..., b])
    torch.testing.assert_close(ratios, ratios[:, :1].sgn().expand_as(ratios))
    assert torch.equal(turned[..., up_axis : up_axis + 1], clouds[..., up_axis : up_axis + 1])
    assert stats.kstest(ratios[:, 0].angle(), stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 0.01


def test_each_cloud_has_one_uniform_factor():
    clouds = clouds_of(400, 6, 5)
    factors = (Augmentation(rotate=False, scale=(0.5, 2))(clouds, seeded()) / clouds).flatten(1)
    torch.testing.assert_close(factors, factors[:, :1].expand_as(factors))
    assert stats.kstest(factors[:, 0], stats.uniform(0.5, 1.5).cdf).pvalue > 0.01


def test_each_axis_has_its_own_stretch():
    clouds = clouds_of(400, 6, 3)
    factors = Augmentation(rotate=False, stretch=(0.5, 2))(clouds, seeded()) / clouds
    torch.testing.assert_close(factors, factors[:, :1].expand_as(factors))
    assert stats.kstest(factors[:, 0].flatten(), stats.uniform(0.5, 1.5).cdf).pvalue > 0.01
    np.testing.assert_allclose(factors[:, 0].T.corrcoef(), np.eye(3), atol=0.15)


@pytest.mark.parametrize(("size", "kept"), [(1, 1), (10, 3), (1000, 300)])
def test_a_share_of_the_points(size, kept):
    assert Augmentation(n_points=0.3)(clouds_of(2, size, 3), seeded()).shape == (2, kept, 3)


def test_jitter_is_gaussian_and_not_scaled():
    clouds = clouds_of(20, 50, 3)
    noise = Augmentation(rotate=False, scale=(3, 3), jitter=0.1)(clouds, seeded()) - 3 * clouds
    assert stats.kstest(noise.flatten(), stats.norm(0, 0.1).cdf).pvalue > 0.01


def test_subsets_have_no_repeats_and_favour_no_point():
    clouds = torch.arange(10.0)[:, None].expand(2, 300, 10, 3)
    kept = Augmentation(rotate=False, n_points=4)(clouds, seeded())
    assert kept.shape == (2, 300, 4, 3)
    assert (kept[..., 0].sort().values.diff() > 0).all()
    assert stats.chisquare(kept[..., 0].flatten().long().bincount()).pvalue > 0.01


def test_the_generator_alone_decides_even_under_autocast():
    augment = Augmentation(scale=(0.8, 1.2), jitter=0.1, n_points=5)
    clouds, state = clouds_of(8, 3).float(), torch.get_rng_state()
    before, first = clouds.clone(), augment(clouds, seeded())
    with torch.autocast("cpu"):
        assert torch.equal(Augmentation(**augment.settings)(clouds, seeded()), first)
    assert not torch.equal(augment(clouds, seeded(1)), first)
    assert torch.equal(clouds, before)
    assert torch.equal(torch.get_rng_state(), state)


def test_stays_on_the_clouds_device_and_reads_no_value():
    augment = Augmentation(scale=(0.8, 1.2), jitter=0.1, n_points=5)
    assert augment(torch.empty(2, 8, 3, device="meta"), seeded()).is_meta


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("up_axis", 3),
        ("up_axis", "z"),
        ("rotate", "z"),
        ("scale", 2),
        ("scale", (2, 1)),
        ("scale", (0, 1)),
        ("jitter", -1),
        ("n_points", 0),
        ("n_points", 9),
        ("n_points", 1.5),
        ("stretch", (2, 1)),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=rf"{name} must.*got"):
        Augmentation(**{name: value})(clouds_of(8, 3), seeded())


def test_bad_calls():
    with pytest.raises(ValueError, match="needs clouds in 3 dimensions"):
        Augmentation(up_axis=1)(clouds_of(8, 2), seeded())
    with pytest.raises(ValueError, match=r"generator must be a torch\.Generator"):
        Augmentation()(clouds_of(8, 3), 0)
