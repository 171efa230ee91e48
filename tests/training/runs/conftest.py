import pytest

from ossdg_components.training import load_run


@pytest.fixture
def run(finished):
    """A copy of the finished run that a test may modify."""
    return load_run(finished.directory, device="cpu", precision="32-true")


@pytest.fixture(scope="session")
def paths(digits):
    return sorted((digits / "faded").glob("*/*"))[::4]
