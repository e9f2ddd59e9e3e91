"""The settings of Appendix D of "A Statistical Manifold Framework for Point Cloud Data"."""

from typing import Any, NamedTuple

from pointcloud_manifold._validation import check_choice
from pointcloud_manifold.nn import Augmentation


class _Preset(NamedTuple):
    architecture: str
    n_epochs: int
    #: The mean MED of the paper's data, and its coefficients for each metric.
    med: float
    points: float
    euclidean: float


#: For the benchmarks, the coefficients are those with the best ModelNet40 in Tables 9 and 10.
_PRESETS = {
    "synthetic-geodesics": _Preset("dgcnn-small", 500, 0.0339, 1e7, 1),
    "synthetic-clusters": _Preset("dgcnn-small", 3000, 0.0341, 1e7, 1),
    "fcnet": _Preset("fcnet", 500, 0.0356, 8000, 1e-4),
    "foldingnet": _Preset("foldingnet", 500, 0.0356, 500, 1e-4),
    "pointcapsnet": _Preset("pointcapsnet", 500, 0.0356, 100, 1e-4),
    "dgcnn-fcnet": _Preset("dgcnn-fcnet", 500, 0.0356, 1000, 1e-4),
}


def preset_parameters(name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the autoencoder's parameters for the preset `name`, with `overrides`."""
    preset = _PRESETS[check_choice(name, "name", _PRESETS)]
    parameters: dict[str, Any] = {
        "architecture": preset.architecture,
        "n_epochs": None if "n_steps" in overrides else preset.n_epochs,
        "batch_size": 16,
        "schedule": "constant",
        "betas": (0.9, 0.999),
        "evenness": 0.0,
        "regularizer": overrides.get("regularizer", "points"),
    }
    if name.startswith("synthetic"):
        parameters |= {"latent_dim": 2, "learning_rate": 1e-3, "k": 0.5}
        options = {"form": "full", "mixup": 0.0}
    else:
        parameters |= {"latent_dim": 512, "learning_rate": 1e-4, "k": 0.8}
        parameters |= {"weight_decay": 1e-6, "augmentation": Augmentation()}
        options = {"form": "probe", "mixup": 0.2}
    if parameters["regularizer"] in ("points", "euclidean"):
        # The authors' metric is sigma^2 times ours, so their loss is chamfer + c sigma^4 R.
        # Dividing by sigma^2 measures lengths in bandwidths and leaves the weight c sigma^2.
        # Their Euclidean R is a length to the fourth, which gives the same weight.
        weight = getattr(preset, parameters["regularizer"]) * (parameters["k"] * preset.med) ** 2
        parameters |= {
            "regularizer_weight": weight,
            "regularizer_options": options | {"scale_free": False, "n_samples": 16},
            "weight_unit": "bandwidth",
        }
    return parameters | overrides
