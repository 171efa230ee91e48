"""A leading ``~`` in an output directory means the home directory, not a directory named ``~``."""

import pytest

from ossdg_components import MaskCache, SaliencyMasker
from ossdg_components.data import write_demo_data


@pytest.mark.parametrize(
    "create_directory", [write_demo_data, lambda path: MaskCache(SaliencyMasker(), path).directory]
)
def test_output_directory_expands_the_tilde(create_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    assert create_directory("~/output") == tmp_path / "home" / "output"
