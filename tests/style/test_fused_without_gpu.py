"""What a machine without a GPU can check: the kernels' values, and that they compile."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ossdg_components import DSU, GlobalProbStyleAug, MixStyle, set_fused_kernels
from ossdg_components.style import fused

triton = pytest.importorskip("triton")
plan = pytest.importorskip("ossdg_components.style.fused.plan")


@pytest.fixture(autouse=True)
def _enable_fused_kernels():
    previous = set_fused_kernels(True)
    yield
    set_fused_kernels(previous)
    fused._build_plan.cache_clear()
    fused._can_run_triton.cache_clear()


def test_kernels_pass_their_tests_under_the_interpreter():
    # A process of its own, as Triton reads the variable when it is imported.
    test_file = Path(__file__).with_name("test_fused.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", test_file, "-k", "not cuda"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


def make_driver(architecture):
    """Return what Triton needs of a GPU driver in order to compile."""
    return SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", architecture, 32),
    )


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("kind", "layout", "shape", "launch_count"),
    [
        (GlobalProbStyleAug, "NLC", (8, 197, 64), 4),
        (GlobalProbStyleAug, "NCL", (1, 8, 8192), 5),
        (DSU, "NLC", (8, 197, 64), 6),
        (MixStyle, "NLC", (8, 197, 64), 4),
    ],
)
def test_kernels_compile_with_vector_loads(
    kind, layout, shape, launch_count, architecture, monkeypatch
):
    launches = []
    monkeypatch.setattr(fused, "_can_run_triton", lambda device: True)
    monkeypatch.setattr(triton.runtime.driver, "_active", make_driver(architecture))
    monkeypatch.setattr(plan.Launcher, "__call__", lambda *arguments: launches.append(arguments))
    z = torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)
    kind(shape[layout.index("C")], p=1.0, layout=layout)(z).sum().backward()
    assert len(launches) == launch_count
    for launcher, *arguments in launches:
        compiled = launcher.kernel.warmup(*arguments, *launcher.constants, grid=launcher.grid)
        ptx = compiled.asm["ptx"]
        assert f".target sm_{architecture}" in ptx
        if "z" in launcher.kernel.arg_names:
            assert "ld.global.v4.b32" in ptx


def test_the_plain_path_runs_without_triton(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(fused, "find_spec", lambda name: None)
    fused._can_run_triton.cache_clear()
    output = DSU(3, p=1.0)(torch.randn(4, 3, 2, 2, requires_grad=True))
    assert "Fused" not in output.grad_fn.name()
