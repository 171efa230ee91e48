"""EMATeacher.update beside the other moving averages."""

from collections.abc import Iterator
from functools import partial

import timm
import torch
from ema_pytorch import EMA
from timm.utils import ModelEmaV3
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from ossdg_components import EMATeacher

from .timing import Bench, Row


def measure_teacher(bench: Bench) -> Iterator[Row]:
    for name in bench.select_case(
        tiny=["test_resnet"],
        usual=["mobilenetv3_small_050", "resnet18", "resnet50", "vit_base_patch16_224"],
        unseen=["efficientnet_b0", "densenet121", "convnext_tiny"],
    ):
        student = timm.create_model(name).to(bench.device)
        averaged = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.99))
        ema_options = {"update_after_step": 0, "update_every": 1, "use_foreach": True}
        updates = {
            "ModelEmaV3": partial(ModelEmaV3(student, 0.99).update, student),
            "AveragedModel": partial(averaged.update_parameters, student),
            "ema-pytorch": EMA(student, beta=0.99, **ema_options).update,
            "ours": partial(EMATeacher(student).update, student),
        }
        for update in updates.values():  # some only copy at first
            update()
        times = bench.measure_median_times(updates)
        teacher_time, fastest_name = times.pop("ours"), min(times, key=times.__getitem__)
        case = f"{name}, against {fastest_name}"
        yield Row(
            "EMATeacher.update", "the fastest of three", case, times[fastest_name], teacher_time
        )
        weights = [
            [parameter.data for parameter in model.parameters()] for model in (averaged, student)
        ]
        run_lerp = partial(torch.foreach.lerp_, weights[0], weights[1], 0.01)
        yield from bench.compare(
            "EMATeacher.update", name, updates["ours"], its_one_kernel=run_lerp
        )
