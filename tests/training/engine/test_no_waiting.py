"""A training step must never synchronize the host with the device."""

import pytest
import torch

from ossdg_components.data import read_labelled
from ossdg_components.methods.registry import find_method
from ossdg_components.training import make_settings
from ossdg_components.training.engine.backbone import build_backbone
from ossdg_components.training.engine.devices import start_fabric
from ossdg_components.training.engine.job import TrainingJob
from ossdg_components.training.engine.split import split_data

METHODS = ["erm", "debug", "dsu-ova", "kase", "self-ensemble"]


def build_loop(name, accelerator, digits):
    options = {"backbone": "small", "image_size": 32, "frozen_stages": 0, "batch_size": 4}
    options |= {"masks": digits / "masks", "crop": 0.8, "colour": 0.5}
    settings = make_settings(name, "quick", accelerator=accelerator, **options)
    fabric, source = start_fabric(settings), read_labelled(digits / "paper").only(list("012"))
    job = TrainingJob(
        fabric, find_method(name), settings, build_backbone(settings, fabric.device), 3
    )
    target_paths = source.paths if job.method.needs_target else ()
    inputs = job.load_inputs(split_data(source, source.class_names, target_paths, settings))
    return job.create_loop(), next(inputs.iterate_batches(range(1)))


@pytest.mark.parametrize("name", METHODS)
def test_steps_run_on_meta_tensors(name, digits):
    loop, batch = build_loop(name, "cpu", digits)
    loop.method.to("meta")
    loop.inputs.device = torch.device("meta")
    optimizer = loop.stepper.optimizers[""]
    groups = [
        {"params": loop.method.parameters()},
        *({"params": []} for _ in optimizer.param_groups[1:]),
    ]
    loop.stepper.optimizers[""] = torch.optim.SGD(groups, 0.1)  # fused ones have no meta kernels
    for _ in range(4):
        assert all(loss.is_meta for loss in loop.run_step(batch).values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", METHODS)
def test_steps_never_synchronize_on_cuda(name, digits):
    loop, batch = build_loop(name, "cuda", digits)
    loop.run_step(batch)  # the first call loads kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [loop.run_step(batch) for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.isfinite() for loss in losses[-1].values())
