import doctest
import importlib
import inspect
import operator
import pathlib
import re
import subprocess
import sys
import textwrap

import matplotlib.pyplot as plt
import pytest
import torch

import pointcloud_manifold

ROOT = pathlib.Path(__file__).parents[1]
SOURCES = [path for path in ROOT.glob("pointcloud_manifold/**/*.py") if ">>>" in path.read_text()]


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, pointcloud_manifold; print({'torch', 'geomstats'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_api_page_lists_each_public_name_and_each_has_an_example():
    public = {}
    for name in pointcloud_manifold.__all__:
        value = getattr(pointcloud_manifold, name)
        if inspect.ismodule(value):
            public |= {f"{name}.{inner}": getattr(value, inner) for inner in value.__all__}
        else:
            public[name] = value
    del public["solvers.ConvergenceError"]  # It stands at the top level too.
    public = {name: value for name, value in public.items() if callable(value)}
    listed = re.findall(r"^   ([\w.]+)$", (ROOT / "docs/api.rst").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(public)
    assert [name for name, value in public.items() if ">>>" not in value.__doc__] == []


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    result = doctest.testmod(module, globs={})  # Each runs as copied, with its own imports.
    plt.close("all")
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.rst")), ids=lambda page: page.stem)
def test_the_manual_names_only_what_exists_and_its_code_runs(page):
    text = page.read_text()
    for name in re.findall(r"\bpcm\.([\w.]*\w)", text):
        assert operator.attrgetter(name)(pointcloud_manifold)
    blocks = re.findall(r"code-block:: python\n((?:\n|   .*\n)+)", text)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        exec("\n".join(map(textwrap.dedent, blocks)), {})
    plt.close("all")
