"""Codes that are pooled over turns about the up axis."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.learning.models import CLOUDS, embedding, small


@pytest.mark.parametrize("up_axis", [0, 1, 2])
@pytest.mark.parametrize(("make", "method"), [(small, "transform"), (embedding, "encode")])
def test_codes_are_the_maximum_over_turns_about_the_centre(make, method, up_axis, tmp_path):
    model, centre = make(up_axis=up_axis).fit(CLOUDS), CLOUDS.mean((0, 1))
    turns = Rotation.from_rotvec(np.outer([0, 120, 240], np.eye(3)[up_axis]), degrees=True)
    turned = [(CLOUDS - centre) @ matrix + centre for matrix in turns.as_matrix()]
    expected = getattr(model, method)(turned).max(0)
    model.set_params(n_turns=3).save(tmp_path / "model")
    pooled = getattr(type(model).load(tmp_path / "model"), method)(turned)
    np.testing.assert_allclose(pooled, [expected] * 3, atol=1e-5)


def test_outlines_turn_in_their_plane():
    outlines = CLOUDS[..., :2] - CLOUDS[..., :2].mean((0, 1))
    model = small(n_turns=2).fit(outlines)
    np.testing.assert_allclose(model.transform(-outlines), model.transform(outlines), atol=1e-5)
    with pytest.raises(ValueError, match="n_turns=2 needs clouds in 3 dimensions"):
        model.fit_transform(CLOUDS[..., :1])
