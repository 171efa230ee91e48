import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from ossdg_components import freeze_stages
from tests.support.models import build_tiny_model, sample_images


def list_trained_children(model):
    return {name.partition(".")[0] for name, each in model.named_parameters() if each.requires_grad}


def list_children_with_updated_statistics(model):
    before = copy.deepcopy(dict(model.named_buffers()))
    model.eval().train()(sample_images())
    buffers = model.named_buffers()
    return {name.partition(".")[0] for name, each in buffers if not each.equal(before[name])}


def test_freeze_stages_includes_embeddings_outside_any_stage():
    model = freeze_stages(build_tiny_model("vit"), -1)
    assert list_trained_children(model) == {"blocks", "norm", "head"}
    assert [block.norm1.weight.requires_grad for block in model.blocks] == [False] * 3 + [True]


@pytest.mark.parametrize(
    "context", [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_freezing_works_in_any_context(context):
    with context():
        model = freeze_stages(build_tiny_model("resnet"), 3)
    assert list_trained_children(model) == {"layer3", "layer4", "fc"}


@pytest.mark.parametrize("convert", [copy.deepcopy, nn.SyncBatchNorm.convert_sync_batchnorm])
def test_frozen_batch_norm_keeps_its_statistics_until_unfrozen(convert):
    model = convert(freeze_stages(build_tiny_model("resnet"), 3))
    assert list_children_with_updated_statistics(model) == {"layer3", "layer4"}
    model.layer2.requires_grad_(True)
    assert list_children_with_updated_statistics(model) == {"layer2", "layer3", "layer4"}


def test_count_of_zero_freezes_nothing_and_a_larger_count_than_stages_raises():
    model = freeze_stages(build_tiny_model("resnet"), 0)
    assert all(each.requires_grad for each in model.parameters())
    with pytest.raises(ValueError, match="5 stages, got -6"):
        freeze_stages(model, -6)
