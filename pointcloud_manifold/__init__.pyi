from . import datasets as datasets
from . import distances as distances
from . import fisher as fisher
from . import learning as learning
from . import nn as nn
from . import plot as plot
from . import solvers as solvers
from ._progress import progress_bars as progress_bars
from .geometry import DeformationSpace as DeformationSpace
from .geometry import InfoRiemannianMetric as InfoRiemannianMetric
from .geometry import LatentSpace as LatentSpace
from .geometry import PointCloudStatisticalManifold as PointCloudStatisticalManifold
from .geometry import PulledBackLatentMetric as PulledBackLatentMetric
from .geometry import to_pymanopt as to_pymanopt
from .ops.runtime.dispatch import use_triton as use_triton
from .solvers import ConvergenceError as ConvergenceError
from .solvers.fitting.alignment import Pose as Pose
from .solvers.fitting.alignment import align as align

__version__: str
