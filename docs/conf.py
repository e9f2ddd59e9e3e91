import pathlib
import sys

import pointcloud_manifold

sys.path.insert(0, str(pathlib.Path(__file__).parent / "_extensions"))

project = "pointcloud_manifold"
author = "The pointcloud_manifold developers"
copyright = f"2027, {author}"
release = pointcloud_manifold.__version__

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.mathjax",
    "sphinx-mathjax-offline",
    "numpydoc",
    "sphinx_gallery.gen_gallery",
    "api_pages",
    "example_pages",
]
exclude_patterns = ["_build", "_templates", "generated/scripts"]
templates_path = ["_templates"]
default_role = "literal"
smartquotes = False  # They would curl the quotes of default="pointnet".

add_module_names = False
autodoc_typehints = "none"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

sphinx_gallery_conf = {
    "examples_dirs": "generated/scripts",  # a copy of examples/, in which the scripts may write
    "gallery_dirs": "gallery",
    "filename_pattern": r"(?<!train_distributed)\.py$",  # That one starts more processes.
    "within_subsection_order": "example_pages.place",
    "image_scrapers": ("example_pages.check_and_collect",),
    "thumbnail_size": (640, 360),
    "backreferences_dir": "generated/backreferences",
    "doc_module": ("pointcloud_manifold",),
    "capture_repr": (),
    "notebook_extensions": set(),  # The scripts parse their arguments, which a notebook cannot.
    "download_all_examples": False,
    "remove_config_comments": True,
    "show_signature": False,
    "write_computation_times": False,
}

html_theme = "pydata_sphinx_theme"
html_title = project
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_copy_source = False
html_sidebars = {"index": [], "getting_started": []}
html_theme_options = {
    "navbar_align": "left",
    "secondary_sidebar_items": ["page-toc"],
    "footer_end": [],
}
