"""geomstats' PathStraightening, the peer of both geodesic benchmarks."""

import geomstats.backend as gs
from geomstats.numerics.geodesic import PathStraightening
from geomstats.numerics.optimization import ScipyMinimize


class TensorFreeMinimize(ScipyMinimize):
    """geomstats' optimizer, but handing SciPy plain numbers: it no longer takes tensors."""

    def minimize(self, loss, start):
        def with_gradient(x):
            value, gradient = gs.autodiff.value_and_grad(loss)(x)
            return float(value), gradient.numpy()

        return super().minimize(with_gradient, start, fun_jac=True)


def path_straightening(space, callback=None, **options):
    """Return the solver, with its default method."""
    optimizer = TensorFreeMinimize(method="L-BFGS-B", callback=callback)
    return PathStraightening(space, optimizer=optimizer, **options)
