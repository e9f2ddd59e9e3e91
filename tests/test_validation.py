import numpy as np
import pytest
import torch

import pointcloud_manifold as pcm

CLOUD = np.arange(12.0).reshape(4, 3)


@pytest.mark.parametrize(
    ("cloud", "cause"),
    [
        (np.ma.masked_greater(CLOUD, 9), "a has masked entries"),
        (torch.tensor(CLOUD).to_sparse(), "a must be a dense tensor.*sparse"),
    ],
)
def test_arrays_that_lack_some_numbers_are_refused(cloud, cause):
    with pytest.raises(ValueError, match=cause):
        pcm.distances.chamfer(cloud, CLOUD)


@pytest.mark.parametrize("cloud", [np.ma.masked_greater(CLOUD, 99), CLOUD.astype(np.longdouble)])
def test_unusual_arrays_of_plain_numbers_are_read(cloud):
    assert pcm.distances.chamfer(cloud, CLOUD + 0.5) == 1.5
