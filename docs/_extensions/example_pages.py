"""Have sphinx-gallery run the examples as a user does, and check what each one finds."""

import pathlib
import re
import shutil
import types

import matplotlib.pyplot as plt
from example_checks import CHECKS
from sphinx_gallery.scrapers import figure_rst


def prepare(app, config):
    """Copy the scripts. An earlier run is kept only for the same scripts and output folder."""
    examples, gallery = app.srcdir.parent / "examples", app.srcdir / "gallery"
    scripts = app.srcdir / config.sphinx_gallery_conf["examples_dirs"]
    scripts.mkdir(parents=True)
    for path in [*examples.glob("*.py"), examples / "README.rst"]:
        shutil.copy(path, scripts)
    removed = any(not (examples / path.name).exists() for path in gallery.glob("*.py"))
    if removed or not (app.doctreedir / "index.doctree").exists():
        shutil.rmtree(gallery, ignore_errors=True)


def place(path):
    """The examples come in the order of their checks, and those that do not run come last."""
    name = pathlib.Path(path).stem
    return list(CHECKS).index(name) if name in CHECKS else len(CHECKS)


def check_and_collect(block, run, gallery_conf):
    """Check a finished script, and return the markup for the picture that it wrote."""
    plt.close("all")
    if "formatted_exception" in run:  # The gallery reports it.
        return ""
    script, names = pathlib.Path(run["src_file"]), types.SimpleNamespace(**run["example_globals"])
    picture = shutil.move(names.args.output, next(run["image_path_iterator"]))
    assert plt.imread(picture).std() > 0.05, "the picture is blank"
    assert script.stem in CHECKS, f"example_checks.py has no check for {script.name}"
    CHECKS[script.stem](names)
    return figure_rst([picture], gallery_conf["src_dir"], f"What {script.name} draws")


def drop_progress_bars(app, page, source):
    if page.startswith("gallery/"):
        source[0] = re.sub(r"(?m)^ +(Training|Fitting shapes): +\d+%\|.*\n", "", source[0])


def setup(app):
    app.connect("config-inited", prepare, priority=2)
    app.connect("source-read", drop_progress_bars)
    return {"parallel_read_safe": True}
