"""A statistical shape model from clouds or meshes, as a scikit-learn transformer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pointcloud_manifold._limits import check_length
from pointcloud_manifold._progress import Bar, progress, progress_bars
from pointcloud_manifold._validation import (
    PathLike,
    RandomState,
    as_generator,
    as_shaped,
    as_tensor,
    check_count,
    check_flag,
    check_positive,
)
from pointcloud_manifold.fisher.warp import MAX_FUNCTIONS, SmoothWarp
from pointcloud_manifold.learning._parameters import (
    keep_arguments,
    parameters_as_json,
    parameters_from_json,
)
from pointcloud_manifold.learning.shapes import groupwise
from pointcloud_manifold.learning.shapes.components import check_n_components, warp_components
from pointcloud_manifold.learning.shapes.specimens import Specimen, as_specimens, default_n_points
from pointcloud_manifold.learning.tensor_file import read_file, with_prefix, write_file
from pointcloud_manifold.solvers.fitting.density import center_and_radius
from pointcloud_manifold.solvers.fitting.motions import free_parameters
from pointcloud_manifold.solvers.fitting.registration import STIFFNESS, Registration, check_units

if TYPE_CHECKING:
    from pointcloud_manifold.geometry import DeformationSpace

_KIND = "saved ShapeAtlas"
#: The fitted arrays that a file holds, besides the warp.
_ARRAYS = (
    "mean_code_",
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "fit_errors_",
    "sizes_",
    "_duals",
    "_vertices",
    "_triangles",
)


class ShapeAtlas(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The mean shape of a set of clouds or meshes, and its modes of variation.

    The shapes may have any sizes and poses, and need no corresponding points. They are sampled
    evenly and aligned, and a smooth warp of one template is fitted to each. The template is itself
    an average, so it favours no specimen. The components of the warps are taken under the Fisher
    metric at the mean, which hardly counts points that slide along the surface. Euclidean distances
    between scores are Fisher distances near the mean, so any statistic can be run on them.

    Give a 2-D outline with its points in order, if you have that: it is then sampled along its
    sides. Any other cloud gains points between near neighbours, which can fill a narrow part.

    Parameters
    ----------
    n_components : int, optional
        By default all: one fewer than the shapes, as a rule.
    n_points : int, optional
        The size of each shape's sample. By default 1,000 in 3-D and 300 in 2-D, or the size of most
        of the clouds if that is smaller.
    align : bool
        Whether to find each shape's rotation. Turn it off if the shapes share an orientation that
        matters. Position is always left out.
    scale : bool
        Whether to leave size out. By default it is part of a shape.
    reflect : bool
        Whether alignment may mirror shapes, as for left and right teeth.
    n_functions : int, optional
    stiffness : float
        As for :class:`~pointcloud_manifold.DeformationSpace`.
    progress_bar : bool
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        Draws the samples. The order of the shapes does not matter.

    Attributes
    ----------
    mean_ : ndarray, shape (n_points, D)
        The mean shape, as a cloud.
    mean_mesh_ : (vertices, triangles), or None
        The same as a mesh, if any shape was one.
    space_ : DeformationSpace
        The warps of the template.
    mean_code_ : ndarray, shape (dim,)
    components_ : ndarray, shape (n_components, dim)
        The mean as a code of `space_`, and the modes as orthonormal tangent vectors there.
    explained_variance_, explained_variance_ratio_ : ndarray, shape (n_components,)
    fit_errors_ : ndarray, shape (N,)
        The Hellinger distance between each shape and its fit, from 0 to 1. Look at those that stand
        out: they may be damaged, mirrored, or of another kind.
    sizes_ : ndarray, shape (N,)
        The RMS radius of each shape's fit, in the data's units.

    Examples
    --------
    Ellipses in any pose that differ in one way have one mode:

    >>> import numpy as np
    >>> import pointcloud_manifold as pcm
    >>> angles = np.linspace(0, 2 * np.pi, 80, endpoint=False)
    >>> outlines = [
    ...     np.stack([length * np.cos(angles), np.sin(angles)], 1)[:, :: (-1) ** i] + i
    ...     for i, length in enumerate(np.linspace(1.5, 2, 6))
    ... ]
    >>> atlas = pcm.learning.ShapeAtlas(2, progress_bar=False, random_state=0).fit(outlines)
    >>> bool(atlas.explained_variance_ratio_[0] > 0.95), atlas.transform(outlines).shape
    (True, (6, 2))
    """

    _warp: SmoothWarp
    _options: dict[str, Any]

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_points: int | None = None,
        align: bool = True,
        scale: bool = False,
        reflect: bool = False,
        n_functions: int | None = None,
        stiffness: float = STIFFNESS,
        progress_bar: bool = True,
        random_state: RandomState = None,
    ) -> None:
        keep_arguments(self, locals())

    def fit(self, shapes: Any, y: Any = None) -> Self:
        """Build the atlas of `shapes`: clouds, (vertices, triangles) pairs, or a ``CloudSet``."""
        self._fit(shapes)
        return self

    def fit_transform(self, shapes: Any, y: Any = None) -> np.ndarray:
        """Build the atlas, and return the scores of its shapes without fitting them again."""
        return self._scores(self._fit(shapes))

    def transform(self, shapes: Any) -> np.ndarray:
        """Align and fit `shapes`, and return their scores ``(N, n_components)``."""
        return self._scores(self._codes(self._register(shapes)))

    def register(self, shapes: Any, points: Any = None) -> np.ndarray:
        """Return corresponding points ``(N, n, D)`` on `shapes`, in each one's own coordinates.

        By default they are those of `mean_`. Pass other `points` ``(n, D)`` on the mean, such as
        landmarks or the vertices of `mean_mesh_`, to find those on each shape.
        """
        check_is_fitted(self)
        on_template = self._warp.template if points is None else self._to_template(points)
        fits = self._register(shapes)
        return fits.poses.undo(self._warp.carry(fits.codes, on_template)).numpy()

    def score_samples(self, shapes: Any) -> np.ndarray:
        """Return minus the errors ``(N,)`` of fitting `shapes`, as `fit_errors_` defines them."""
        return -self._register(shapes).errors.numpy()

    def inverse_transform(self, scores: Any) -> np.ndarray:
        """Return the clouds ``(..., n_points, D)`` of `scores` ``(..., n_components)``."""
        check_is_fitted(self)
        return self._decode(scores, self._warp.template)

    def to_shapes(self, scores: Any) -> list[Any]:
        """Return a shape for each row of `scores`: a mesh if the atlas has one, else a cloud."""
        check_is_fitted(self)
        points = self._decode(scores, torch.from_numpy(self._vertices))
        rows = points.reshape(-1, *self._vertices.shape)
        return [(x, self._triangles.copy()) if len(self._triangles) else x for x in rows]

    def mode(self, index: int, deviations: Any = (-2, 0, 2)) -> list[Any]:
        """Return the shapes at so many standard `deviations` along one component, from index 0."""
        check_is_fitted(self)
        index = check_count(index, "index", 0, len(self.components_) - 1)
        step = np.eye(len(self.components_))[index] * np.sqrt(self.explained_variance_)
        return self.to_shapes(np.outer(as_tensor(deviations, "deviations"), step))

    def sample(self, n_samples: int = 1, random_state: RandomState = None) -> list[Any]:
        """Return new shapes, whose scores are Gaussian with the variances of the data's."""
        check_is_fitted(self)
        size = check_count(n_samples, "n_samples"), len(self.components_)
        return self.to_shapes(
            as_generator(random_state).normal(0, self.explained_variance_**0.5, size)
        )

    @property
    def mean_(self) -> np.ndarray:
        """The mean shape as a cloud."""
        return self._warp(torch.from_numpy(self.mean_code_[None]))[0].numpy()

    @property
    def mean_mesh_(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The mean shape as a mesh, if any shape was one."""
        return self.mode(0, [0])[0] if len(self._triangles) else None

    @functools.cached_property
    def space_(self) -> "DeformationSpace":
        """The warps of the template. Reading this imports geomstats."""
        from pointcloud_manifold.geometry import DeformationSpace

        return DeformationSpace._from_warp(self._warp, self._bandwidth, self._options["stiffness"])

    def save(self, path: PathLike) -> None:
        """Write the fitted atlas to one safetensors file, which holds no code."""
        check_is_fitted(self)
        tensors = {name: torch.from_numpy(getattr(self, name)) for name in _ARRAYS}
        tensors |= {f"warp/{name}": value for name, value in self._warp.state_dict().items()}
        header = {"parameters": parameters_as_json(self), "options": self._options}
        write_file(path, _KIND, header, tensors)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read an atlas that :meth:`save` wrote."""
        with read_file(path, _KIND) as (header, tensors):
            atlas = cls(**parameters_from_json(header["parameters"], {}))
            atlas.__dict__.update({name: tensors[name].numpy() for name in _ARRAYS})
            atlas._warp, atlas._options = (
                SmoothWarp(**with_prefix("warp/", tensors)),
                header["options"],
            )
        return atlas

    @property
    def _bandwidth(self) -> float:
        """That of the fits, at the mean's size."""
        return self._warp.bandwidth * self._options["size"]

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _fit(self, shapes: Any) -> Tensor:
        """Set the fitted attributes, unless anything fails, and return the shapes' codes."""
        specimens = as_specimens(shapes)
        check_n_components(self.n_components, len(specimens))
        if self.n_functions is not None:
            check_count(self.n_functions, "n_functions", 0, MAX_FUNCTIONS)
        n_points = default_n_points(specimens) if self.n_points is None else self.n_points
        # The fitted atlas keeps its own options, so that a later `set_params` cannot spoil it.
        fitted = type(self)(progress_bar=self.progress_bar)
        options: dict[str, Any] = {
            **{
                name: check_flag(getattr(self, name), name)
                for name in ("align", "scale", "reflect")
            },
            "n_points": check_count(n_points, "n_points", minimum=3),
            "stiffness": check_positive(self.stiffness, "stiffness"),
            "seed": int(as_generator(self.random_state).integers(2**62)),
        }
        fitted._options = options
        n_for_template = groupwise.TEMPLATE_ROUNDS * min(
            len(specimens), groupwise.TEMPLATE_SPECIMENS
        )
        with fitted._bar(len(specimens) + n_for_template) as bar:
            samples = fitted._sample(specimens)
            fit = functools.partial(fitted._fit_samples, advance=bar.update)
            template, warp = groupwise.find_template(
                specimens, samples, fit, self.n_functions, options["seed"]
            )
            fitted._warp, fits = warp, fit(warp, samples, False)

        # With size left out, the shapes are shown at their average size.
        options["size"] = float(fits.poses.scales.reciprocal().mean())
        codes = fitted._codes(fits)
        posing = free_parameters(samples.shape[2], rotate=options["align"], scale=options["scale"])
        found = warp_components(warp, codes, fitted._bandwidth, posing, self.n_components)
        fitted.components_, fitted._duals, variances, ratios = (x.numpy() for x in found)
        fitted.explained_variance_, fitted.explained_variance_ratio_ = variances, ratios
        fitted.mean_code_ = codes.mean(0).numpy()
        # Unlike the samples, the fits have no stray points or holes to change their sizes.
        sizes = center_and_radius(warp(fits.codes))[1].flatten() / fits.poses.scales
        fitted.fit_errors_, fitted.sizes_ = fits.errors.numpy(), sizes.numpy()
        fitted._vertices = template.points
        fitted._triangles = (
            np.empty((0, 3), np.int64) if template.triangles is None else template.triangles
        )
        self.__dict__.pop("space_", None)
        self.__dict__.update(
            {name: getattr(fitted, name) for name in (*_ARRAYS, "_warp", "_options")}
        )
        return codes

    @contextlib.contextmanager
    def _bar(self, total: int) -> Iterator[Bar]:
        switch = contextlib.nullcontext() if self.progress_bar else progress_bars(False)
        with switch, progress("Fitting shapes", total) as bar:
            yield bar

    def _sample(self, specimens: list[Specimen], typical: float | None = None) -> Tensor:
        """Return the specimens' samples, if their radii are near the `typical` one."""
        options = self._options
        samples = torch.stack([x.sample(options["n_points"], options["seed"]) for x in specimens])
        radii = center_and_radius(samples)[1].flatten()
        for specimen, radius in zip(specimens, radii.tolist(), strict=True):
            check_length(radius, f"the radius of {specimen.name}")
        if not options["scale"]:
            check_units(
                radii / (typical or radii.median()),
                lambda index: specimens[index].name,
                "the typical shape: convert it to the others' units, or pass scale=True to leave "
                "size out of the study",
            )
        return samples

    def _fit_samples(
        self, warp: SmoothWarp, samples: Tensor, aligned: bool, advance: Callable[[int], object]
    ) -> groupwise.Fits:
        options = self._options
        registration = Registration(warp, options["stiffness"])
        align = options["align"] and not aligned
        return groupwise.register(registration, samples, align, options["reflect"], advance)

    def _register(self, shapes: Any) -> groupwise.Fits:
        check_is_fitted(self)
        specimens = as_specimens(shapes, self._warp.template.shape[1])
        with self._bar(len(specimens)) as bar:
            samples = self._sample(specimens, float(np.median(self.sizes_)))
            return self._fit_samples(self._warp, samples, False, bar.update)

    def _codes(self, fits: groupwise.Fits) -> Tensor:
        """Return the codes of the fits, at the specimens' own sizes unless size is left out."""
        sizes = 1 / fits.poses.scales
        if self._options["scale"]:
            sizes = torch.full_like(sizes, self._options["size"])
        center = self._warp.center
        matrices = sizes[:, None, None] * torch.eye(len(center)).to(center)
        return self._warp.then_affine(fits.codes, matrices, center - matrices @ center)

    def _scores(self, codes: Tensor) -> np.ndarray:
        return (codes.numpy() - self.mean_code_) @ self._duals.T

    def _decode(self, scores: Any, points: Tensor) -> np.ndarray:
        given = (
            as_shaped(scores, "scores", (len(self.components_),)).detach().cpu().double().numpy()
        )
        codes = self.mean_code_ + given.reshape(-1, len(self.components_)) @ self.components_
        moved = self._warp.carry(torch.from_numpy(codes), points)
        return moved.numpy().reshape(*given.shape[:-1], *points.shape)

    def _to_template(self, points: Any) -> Tensor:
        """Return the points of the template that the mean's warp takes to `points`."""
        warp, size = self._warp, self._options["size"]
        goal = as_shaped(points, "points", warp.center.shape).detach().cpu().double()
        goal = goal.reshape(-1, len(warp.center))
        # The mean is the template at another size, and hardly warped, so this iteration converges.
        found = warp.center + (goal - warp.center) / size
        for _ in range(10):
            found = (
                found
                + (goal - warp.carry(torch.from_numpy(self.mean_code_[None]), found)[0]) / size
            )
        return found
