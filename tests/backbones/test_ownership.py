"""An inserted layer belongs to the module that it follows."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
from torch import nn

from ossdg_components import (
    MixStyle,
    insert_style_aug,
    remove_style_aug,
    style_aug_disabled,
    style_aug_layers,
)
from tests.support.models import (
    Block,
    OwnModel,
    build_tiny_model,
    is_deterministic,
    sample_images,
    were_all_layers_applied,
)

BACKBONES = {
    "resnet": lambda: build_tiny_model("resnet"),
    "regnet": lambda: timm.create_model("regnetx_002", num_classes=3),
    "densenet": lambda: timm.models.DenseNet(4, (2, 2, 2, 2), num_classes=3),
}


@pytest.fixture(params=BACKBONES)
def model(request):
    model = nn.Sequential(BACKBONES[request.param](), nn.Linear(3, 2))
    return insert_style_aug(model, example_input=sample_images(), p=1.0)


def test_layers_follow_the_backbones_mode(model):
    images = sample_images()
    model[0].eval()
    assert is_deterministic(model, images)
    model.eval()
    model[0].train()
    assert not is_deterministic(model, images)


def test_controls_act_on_a_submodule(model):
    images = sample_images()
    assert [f"0.{site}" for site in style_aug_layers(model[0])] == list(style_aug_layers(model))
    with style_aug_disabled(model[0]):
        assert is_deterministic(model, images)
    assert not is_deterministic(model, images)
    remove_style_aug(model[0])
    assert is_deterministic(model.train(), images)
    assert not style_aug_layers(model)
    assert were_all_layers_applied(insert_style_aug(model, example_input=images, p=1.0), images)


def test_children_are_unchanged_and_a_sliced_backbone_keeps_its_layers():
    model, images = build_tiny_model("resnet"), sample_images()
    containers = [model, model.layer1, model.layer2, model.layer3]
    children = [list(each.children()) for each in containers]
    insert_style_aug(model, p=1.0)
    assert [list(each.children()) for each in containers] == children
    backbone = copy.deepcopy(nn.Sequential(*children[0][:-1])).double()
    assert list(style_aug_layers(backbone)) == ["4", "5", "6"]
    assert were_all_layers_applied(backbone, images.double())
    assert is_deterministic(backbone.eval(), images.double())


def test_removal_from_one_stage_keeps_the_other_layers():
    model = insert_style_aug(build_tiny_model("resnet"), p=1.0)
    remove_style_aug(model.layer2)
    assert list(style_aug_layers(model)) == ["layer1", "layer3"]
    assert were_all_layers_applied(model, sample_images())
    model.load_state_dict(model.state_dict())


def test_removal_keeps_a_later_forward_wrapper():
    model, calls = insert_style_aug(OwnModel(), p=1.0), []
    styled_forward = model.blocks[0].forward
    model.blocks[0].forward = lambda inputs: calls.append(1) or styled_forward(inputs)
    assert is_deterministic(remove_style_aug(model), sample_images())
    assert len(calls) == 2


def test_removed_model_pickles_without_the_package():
    model = remove_style_aug(insert_style_aug(torchvision.models.DenseNet(4, (1, 1, 1, 1), 8)))
    assert b"ossdg" not in pickle.dumps(model)


def test_layers_placed_by_hand_are_listed_and_not_removed():
    model = nn.Sequential(Block(3, 4), Block(4, 4), MixStyle(4))
    assert list(style_aug_layers(insert_style_aug(model, "0"))) == ["0", "2"]
    assert style_aug_layers(remove_style_aug(model)) == {"2": model[2]}


def test_replaced_host_raises_in_train():
    model = insert_style_aug(OwnModel())
    model.blocks[0] = Block(3, 4)
    with pytest.raises(RuntimeError, match="would never run"):
        model.train()
    remove_style_aug(model).train()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_runs_and_removes_its_own_layers(clone):
    model = insert_style_aug(build_tiny_model("resnet"), p=1.0)
    model_copy = clone(model).to(torch.float64)
    assert were_all_layers_applied(model_copy, sample_images().double())
    assert not any(each.running_variances.any() for each in style_aug_layers(model).values())
    assert b"ossdg" not in pickle.dumps(remove_style_aug(model_copy))
    assert were_all_layers_applied(model, sample_images())
