import doctest
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import settings

import ossdg_components
from ossdg_components import data, methods, training

if find_spec("triton") is None:  # torch brings it on Linux only
    collect_ignore = [f"ossdg_components/style/fused/{name}.py" for name in ("kernels", "plan")]

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _isolate_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("torch_home")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _add_doctest_names(doctest_namespace):
    doctest_namespace.update(torch=torch, timm=timm, Path=Path)
    for package in (ossdg_components, data, methods, training):
        doctest_namespace.update({name: getattr(package, name) for name in package.__all__})


@pytest.fixture(scope="session")
def example_directory(_add_doctest_names, doctest_namespace, tmp_path_factory):
    """A directory with digits/ and runs/digits, as the example of train() writes them."""
    with chdir(directory := tmp_path_factory.mktemp("examples")):
        exec(doctest.script_from_examples(training.train.__doc__), dict(doctest_namespace))
    return directory


@pytest.fixture(autouse=True)
def _set_doctest_directory(request):
    """Keep the files that examples write out of the checkout."""
    if isinstance(request.node, pytest.DoctestItem):
        source = request.node.dtest.docstring
        reads_example = 'load_run("runs/digits' in source or '"digits/' in source
        directory = request.getfixturevalue("example_directory" if reads_example else "tmp_path")
        request.getfixturevalue("monkeypatch").chdir(directory)
