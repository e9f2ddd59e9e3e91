"""The experiments of Katageri et al., and three ways to interpolate on one decoder.

classification  SW2 beside L2 and an untrained encoder, with the robustness curves
variants        no head, views that turn, the cosine, and atoms in four and eight dimensions
segmentation    a head on a frozen encoder, on generated shapes or ShapeNet-Part
interpolation   straight, barycentric and Fisher paths, by the noise of their clouds

--data holds modelnet40_train.npz, modelnet40_test.npz and modelnet10.npz, for load_archive.
"""

import pathlib

import jobs
import wasserstein_classification as classification
import wasserstein_shapes as shapes

EXPERIMENTS = {
    "classification": classification.headline,
    "variants": classification.variants,
    "segmentation": shapes.segmentation,
    "interpolation": shapes.interpolation,
}

if __name__ == "__main__":
    parser = jobs.parser(__doc__, EXPERIMENTS)
    parser.add_argument("--data", type=pathlib.Path, default="data", help="ModelNet's folder")
    parser.add_argument("--scanobjectnn", type=pathlib.Path, help="also classify this set")
    parser.add_argument("--shapenet-part", type=pathlib.Path, help="segment this set")
    args = parser.parse_args()
    EXPERIMENTS[args.experiment](args)
