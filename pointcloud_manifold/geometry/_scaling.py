"""Make geomstats' ``ScalarProductMetric`` scale every method of this package's metrics.

That wrapper copies a metric's methods, and multiplies the results of those that it knows by a power
of its scale. Its ``register_scaled_method`` adds methods, but only for five fixed powers. None of
them fits a volume, whose power is half the dimension; a walk, whose step size is an argument; or a
geodesic's result, of which only one field is a length.

So these methods are registered on the wrapper's class as properties, which take the method from
``scale * metric``. A wrapper of any other metric behaves as it did.
"""

from typing import Any

from geomstats.geometry.scalar_product_metric import ScalarProductMetric

from pointcloud_manifold.geometry._metric import TensorMetric


def native_metric(space: Any) -> TensorMetric:
    """Return the metric that `space` is equipped with, as one of this package's own classes."""
    metric: Any = getattr(space, "metric", None)
    if isinstance(getattr(metric, "underlying_metric", None), TensorMetric):
        metric = float(metric.scale) * metric.underlying_metric
    if not isinstance(metric, TensorMetric):
        raise ValueError(
            "space must be equipped with an InfoRiemannianMetric or a PulledBackLatentMetric, "
            f"got {metric!r}"
        )
    return metric


def _register(name: str) -> None:
    """Intercept the wrapper's copy of the method `name`."""

    def get(wrapper: Any) -> Any:
        if isinstance(wrapper.underlying_metric, TensorMetric):
            return getattr(float(wrapper.scale) * wrapper.underlying_metric, name)
        return vars(wrapper).get(name) or getattr(wrapper.underlying_metric, name)

    setattr(ScalarProductMetric, name, property(get, lambda x, copy: vars(x).update({name: copy})))


for _name in ("log_volume_element", "random_walk", "solve_geodesic", "volume_element"):
    _register(_name)
