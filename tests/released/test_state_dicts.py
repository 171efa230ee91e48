"""State dicts written by release 0.1.0 load strictly and give the same outputs."""

import timm
import torch
from torch.testing import assert_close

import ossdg_components as oc


def build_inserted_model():
    return oc.insert_style_aug(timm.create_model("test_efficientnet", num_classes=3), p=1.0)


def test_inserted_model_gives_released_outputs(released_directory, released_outputs):
    model, images = build_inserted_model(), released_outputs["images"]
    model.load_state_dict(torch.load(released_directory / "inserted.pt"))
    assert_close(model.eval()(images), released_outputs["inserted.eval"], atol=1e-4, rtol=1e-4)
    torch.manual_seed(0)
    assert_close(model.train()(images), released_outputs["inserted.train"], atol=1e-4, rtol=1e-4)


def test_teacher_gives_released_outputs(released_directory, released_outputs):
    model, images = build_inserted_model(), released_outputs["images"]
    teacher = oc.EMATeacher(model, decay=0.9, warmup=True)
    teacher.load_state_dict(torch.load(released_directory / "teacher.pt"))
    assert_close(teacher(images), released_outputs["teacher.eval"], atol=1e-4, rtol=1e-4)
    model.load_state_dict(torch.load(released_directory / "inserted.pt"))
    teacher.update(model)
    assert_close(teacher(images), released_outputs["teacher.updated"], atol=1e-4, rtol=1e-4)
