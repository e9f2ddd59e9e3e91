"""The Fisher geometry of point clouds, for geomstats and torch.

Names load on first use, so code that only trains never imports geomstats.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
