from pathlib import Path

import pytest
from safetensors.torch import load_file

collect_ignore = ["write_0_1_0.py"]


@pytest.fixture(scope="session")
def released_directory():
    return Path(__file__).parent / "0.1.0"


@pytest.fixture(scope="session")
def released_outputs(released_directory):
    return load_file(released_directory / "outputs.safetensors")
