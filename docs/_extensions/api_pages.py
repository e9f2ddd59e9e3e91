"""Keep the API pages to the names of today, and to the methods that matter here."""

import shutil

#: geomstats' own methods that users of our classes need. They call our solvers and metrics.
FROM_GEOMSTATS = {"equip_with_metric", "exp", "geodesic", "log", "norm"}


def remove_old_pages(app, config):
    shutil.rmtree(app.srcdir / "generated", ignore_errors=True)


def skip_foreign(app, what, name, member, skip, options):
    """Leave out what a class inherits from torch, geomstats, Lightning or scikit-learn."""
    function = getattr(member, "fget", member)
    ours = str(getattr(function, "__module__", "")).startswith("pointcloud_manifold")
    return skip or (callable(function) and not ours and name not in FROM_GEOMSTATS)


def setup(app):
    app.connect("config-inited", remove_old_pages, priority=1)
    app.connect("autodoc-skip-member", skip_foreign)
    return {"parallel_read_safe": True}
