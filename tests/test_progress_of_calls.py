"""Each long public call reports its progress, on a clock that advances whenever it is read."""

import itertools
import re

import numpy as np
import pytest

import pointcloud_manifold as pcm
from pointcloud_manifold import _progress
from tests.surfaces import Sphere, latent_space

CLOUDS = np.random.default_rng(0).normal(size=(12, 6, 2))
A, V, W = CLOUDS[0], 0.1 * CLOUDS[1], CLOUDS[2]
SPACE = pcm.PointCloudStatisticalManifold(6, 2, 0.3)
LATENT = latent_space(Sphere())
CALLS = {
    "exp between clouds": lambda: SPACE.metric.exp(V, A),
    "exp between codes": lambda: LATENT.metric.exp(V[0], A[0]),
    "transport between clouds": lambda: SPACE.metric.parallel_transport(W, A, V),
    "transport between codes": lambda: LATENT.metric.parallel_transport(W[0], A[0], V[0]),
    "random_walk": lambda: SPACE.metric.random_walk(A, 3, random_state=0),
    "christoffels": lambda: SPACE.metric.christoffels(A),
    "align": lambda: pcm.align(A, W),
    "encode": lambda: pcm.DeformationSpace(A).encode(A + V),
    "hellinger": lambda: pcm.distances.pairwise(CLOUDS),
    "chamfer": lambda: pcm.distances.pairwise(CLOUDS, CLOUDS[:3], "chamfer"),
    "earth_movers": lambda: pcm.distances.pairwise(CLOUDS, metric="earth_movers"),
    "sliced_wasserstein": lambda: pcm.distances.pairwise(CLOUDS, metric="sliced_wasserstein"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_slow_call_shows_a_bar_that_gets_near_its_end(name, monkeypatch, capsys):
    monkeypatch.setattr(_progress, "monotonic", itertools.count(0, 10).__next__)
    CALLS[name]()
    assert max(map(int, re.findall(r"(\d+)%\|", capsys.readouterr().err))) >= 80
    with pcm.progress_bars(False):
        CALLS[name]()
    assert capsys.readouterr() == ("", "")
