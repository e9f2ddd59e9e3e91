"""Keep the API pages to the names of today, and to the methods that this package defines."""

import shutil


def remove_old_pages(app, config):
    shutil.rmtree(app.srcdir / "generated", ignore_errors=True)


def skip_foreign(app, what, name, member, skip, options):
    """Leave out what a class inherits from torch, geomstats, Lightning or scikit-learn."""
    module = getattr(getattr(member, "fget", member), "__module__", None) or ""
    return (
        skip
        or ((callable(member) or isinstance(member, property))
        and not module.startswith("pointcloud_manifold"))
    )


def setup(app):
    app.connect("config-inited", remove_old_pages, priority=1)
    app.connect("autodoc-skip-member", skip_foreign)
    return {"parallel_read_safe": True}
