"""Shaded meshes, and the modes of a shape atlas."""

import contextlib
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import CenteredNorm, to_rgba
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

from pointcloud_manifold._validation import as_triangles, check_count
from pointcloud_manifold.plot._canvas import (
    VIEW,
    Camera,
    as_array,
    as_like,
    as_points,
    canvas,
    is_solid,
    new_figure,
)
from pointcloud_manifold.plot._clouds import cloud

#: The light comes from the viewer's upper left. Triangles that it grazes keep this brightness.
_LIGHT, _AMBIENT = np.array([-0.35, 0.45, 0.82]), 0.3
#: The view of a shape that has been laid flat.
_FROM_ABOVE = (55.0, -90.0)
#: Meshes with more triangles go into PDF and SVG files as pixels.
_MAX_VECTOR_TRIANGLES = 10_000


def mesh(
    vertices: Any,
    triangles: Any,
    ax: Axes | None = None,
    *,
    color: Any = "0.85",
    values: Any = None,
    cmap: Any = None,
    norm: Any = None,
    colorbar: str | None = None,
    frame: Any = None,
    up_axis: int | None = 2,
    view: tuple[float, float] | None = VIEW,
) -> Axes:
    """Draw a shaded triangle mesh, in one colour or painted with a value at each vertex.

    Parameters
    ----------
    vertices : array-like of shape (n, 3) or (n, 2)
    triangles : array-like of int, shape (m, 3)
    ax : Axes, optional
        By default new flat axes, onto which the mesh is projected. 3-D axes can be turned by hand.
    color : colour
    values : array-like of shape (n,), optional
        Numbers to paint on the surface instead, such as errors or a test statistic.
    cmap, norm : optional
        As for matplotlib's ``imshow``.
    colorbar : str, optional
        The label of a colour bar for the `values`. By default there is none.
    frame, up_axis, view
        As for :func:`cloud`. A `view` of None turns the mesh to show its broad side.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> from pointcloud_manifold.plot import mesh
    >>> corners = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
    >>> triangles = [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]]
    >>> ax = mesh(corners, triangles, values=[0, 0, 0, 1], colorbar="height")
    >>> plt.close(ax.figure)
    """
    vertices = as_points(vertices, "vertices")
    triangles = as_triangles(triangles, len(vertices))
    camera = Camera(vertices.shape[1], up_axis, _FROM_ABOVE if view is None else view)
    held = vertices if frame is None else np.r_[vertices, camera.as_frame(frame)]
    if view is None:
        turn = _broad_side_up(vertices, triangles)
        vertices, held = vertices @ turn.T, held @ turn.T
    scale = ScalarMappable(norm, cmap)
    colors = np.tile(to_rgba(color), (len(triangles), 1))
    if values is not None:
        values = as_like(values, "values", (len(vertices),))
        scale.norm.autoscale_None(values)
        colors = scale.to_rgba(values[triangles].mean(1))
    seen = _in_space(vertices @ camera.basis.T)[triangles]
    normals = _unit(np.cross(seen[:, 1] - seen[:, 0], seen[:, 2] - seen[:, 0]))
    # Both sides are lit, since open surfaces show both and files disagree on which is outside.
    colors[:, :3] *= _AMBIENT + (1 - _AMBIENT) * np.abs(normals @ _unit(_LIGHT))[:, None]
    order = seen[:, :, 2].sum(1).argsort()
    with canvas(ax, solid=ax is not None and vertices.shape[1] == 3) as ax:
        kind = Poly3DCollection if is_solid(ax) else PolyCollection
        # Edges in the faces' own colours close the hairline gaps that antialiasing leaves.
        surface = kind(
            camera.project(vertices, ax)[triangles[order]],
            facecolors=colors[order],
            edgecolors=colors[order],
            linewidths=0.3,
            rasterized=len(triangles) > _MAX_VECTOR_TRIANGLES,
        )
        ax.add_collection(surface, autolim=False)
        camera.show(ax, held)
        if colorbar is not None:
            ax.figure.colorbar(scale, ax=ax, label=colorbar, shrink=0.7)
        return ax


def modes(
    atlas: Any,
    axes: Any = None,
    *,
    n_modes: int = 3,
    deviations: Any = (-2, 0, 2),
    **style: Any,
) -> np.ndarray:
    """Draw an atlas's leading modes of variation, one in each row, all at one scale.

    A mesh is painted by how far it lies outside the mean (red) or inside it (blue). A cloud is
    drawn over the mean, which is grey. Unless a `view` is given, the mean's broad side is shown.

    Parameters
    ----------
    atlas : ShapeAtlas
        A fitted one.
    axes : array of Axes, shape (n_modes, len(deviations)), optional
        By default those of a new figure.
    n_modes : int
        How many to draw, if the atlas has as many.
    deviations : sequence of float
        Where to draw each mode, in standard deviations from the mean.
    **style
        Passed to :func:`mesh` or to :func:`cloud`.

    Returns
    -------
    ndarray of Axes

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> import pointcloud_manifold as pcm
    >>> angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    >>> ellipses = [np.stack([a * np.cos(angles), np.sin(angles)], 1) for a in (1.4, 1.7, 2)]
    >>> axes = pcm.plot.modes(pcm.learning.ShapeAtlas(1, progress_bar=False).fit(ellipses))
    >>> axes.shape
    (1, 3)
    >>> plt.close(axes[0, 0].figure)
    """
    (mean,), steps = atlas.mode(0, [0]), as_array(deviations, "deviations").ravel()
    mean, triangles = mean if isinstance(mean, tuple) else (mean, None)
    n_modes = min(check_count(n_modes, "n_modes"), len(atlas.components_))
    rows = [atlas.mode(index, steps) for index in range(n_modes)]
    shapes = np.array([[x if triangles is None else x[0] for x in row] for row in rows])
    if "view" not in style:
        turn = _broad_side_up(mean, triangles)
        mean, shapes, style = mean @ turn.T, shapes @ turn.T, style | {"view": _FROM_ABOVE}
    style = {"frame": shapes} | style
    if triangles is not None:
        heights = ((shapes - mean) * _outward_normals(mean, triangles)).sum(-1)
        style = {"cmap": "coolwarm", "norm": CenteredNorm(0, np.abs(heights).max())} | style

    size = (2.2 * len(steps) + 0.4, 1.7 * n_modes + 0.3)
    options = {"nrows": n_modes, "ncols": len(steps), "figsize": size, "squeeze": False}
    with new_figure(**options) if axes is None else contextlib.nullcontext(axes) as panels:
        if np.shape(panels) != shapes.shape[:2]:
            raise ValueError(f"axes must have shape {shapes.shape[:2]}, got {np.shape(panels)}")
        for (row, column), ax in np.ndenumerate(panels):
            if triangles is None:
                cloud(mean, ax, **style | {"color": "0.8"})
                cloud(shapes[row, column], ax, **style)
            else:
                mesh(shapes[row, column], triangles, ax, values=heights[row, column], **style)
            if row == 0:
                ax.set_title(f"{steps[column]:+g} SD" if steps[column] else "mean")
            if column == 0:
                label = f"mode {row + 1}: {atlas.explained_variance_ratio_[row]:.0%}"
                ax.annotate(
                    label, (0, 0.5), xycoords="axes fraction", rotation=90, ha="right", va="center"
                )
        return np.asarray(panels)


def _broad_side_up(points: np.ndarray, triangles: np.ndarray | None) -> np.ndarray:
    """Return the rotation that lays a shape flat, with the outside of an open mesh on top."""
    turn = np.linalg.svd(points - points.mean(0), full_matrices=False).Vh
    turn[0] *= np.sign((((points - points.mean(0)) @ turn[0]) ** 3).sum()) or 1
    if triangles is not None and _outward_normals(points, triangles).sum(0) @ turn[-1] < 0:
        turn[-1] *= -1
    turn[1] *= np.linalg.det(turn)
    return turn


def _in_space(points: np.ndarray) -> np.ndarray:
    return np.pad(points, [(0, 0), (0, 3 - points.shape[1])])


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def _outward_normals(vertices: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """Return unit normals at the vertices, on the side that mostly faces away from the centroid."""
    corners = _in_space(vertices - vertices.mean(0))[triangles]
    areas = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    normals = np.zeros((len(vertices), 3))
    np.add.at(normals, triangles, np.sign((areas * corners[:, 0]).sum()) * areas[:, None])
    return _unit(normals)[:, : vertices.shape[1]]
