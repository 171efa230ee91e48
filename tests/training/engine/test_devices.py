import os

import pytest
from lightning_fabric.plugins import environments

from ossdg_components.training.engine.devices import _detect_launcher, resolve_precision

JOB = {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "pets", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


def test_slurm_batch_script_starts_its_own_processes(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | JOB)
    environment, *counts = _detect_launcher(2)
    assert (type(environment), counts) == (environments.LightningEnvironment, [2, 1])


def test_srun_tasks_become_the_ranks(monkeypatch):
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}
    monkeypatch.setattr(os, "environ", os.environ | JOB | step)
    environment, *counts = _detect_launcher(1)
    assert (type(environment), counts) == (environments.SLURMEnvironment, [2, 2])
    with pytest.raises(ValueError, match="srun started 4 tasks on 2 nodes, and devices is 3"):
        _detect_launcher(3)


@pytest.mark.parametrize(("supported", "expected"), [(True, "bf16-mixed"), (False, "32-true")])
def test_auto_precision_follows_the_hardware(supported, expected, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": supported})
    assert resolve_precision("auto", "cpu") == expected
    assert resolve_precision("16-mixed", "cpu") == "16-mixed"
