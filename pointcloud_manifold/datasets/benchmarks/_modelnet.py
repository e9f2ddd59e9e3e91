"""The meshes of ModelNet."""

from pointcloud_manifold._validation import PathLike, RandomState
from pointcloud_manifold.datasets._cloud_set import CloudSet
from pointcloud_manifold.datasets.io._folder import load_folder


def load_modelnet(
    folder: PathLike,
    split: str | None = None,
    *,
    n_points: int = 2048,
    normalize: str | None = "sphere",
    even: bool = False,
    random_state: RandomState = None,
) -> CloudSet:
    r"""Sample the meshes of ModelNet10 or ModelNet40.

    Parameters
    ----------
    folder : path
        It holds ``<class>/train/*.off`` and ``<class>/test/*.off``.
    split : {"train", "test"}, optional
    n_points : int, default=2048
    normalize, even, random_state
        As in :func:`load_folder`. The defaults are those of Katageri et al.

    Returns
    -------
    CloudSet
        z up.

    References
    ----------
    Wu, Song, Khosla, Yu, Zhang, Tang and Xiao, "3D ShapeNets: A Deep Representation for
    Volumetric Shapes".

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> from pointcloud_manifold.datasets import load_modelnet
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     (path := Path(folder, "tent", "train", "tent_0001.off")).parent.mkdir(parents=True)
    ...     _ = path.write_text("OFF\n3 1 0\n1 0 0\n0 1 0\n0 0 1\n3 0 1 2\n")
    ...     data = load_modelnet(folder, "train", random_state=0)
    >>> data.points.shape, data.class_names
    ((1, 2048, 3), ('tent',))
    """
    return load_folder(
        folder,
        n_points,
        split=split,
        pattern="*/*/*.off",
        normalize=normalize,
        even=even,
        up_axis=2,
        random_state=random_state,
    )
