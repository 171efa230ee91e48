"""Saving and loading a model with inserted layers."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close

from ossdg_components import insert_style_aug, style_aug_layers
from ossdg_components.backbones.attachment import get_plain_state_dict
from tests.support.models import build_tiny_model, sample_images, were_all_layers_applied


def build_trained_model(after=None):
    model = insert_style_aug(build_tiny_model("vit"), after, p=1.0)
    assert were_all_layers_applied(model, sample_images())
    return model


def test_checkpoint_from_before_the_insertion_resets_the_layers():
    model = build_trained_model()
    model.load_state_dict(build_tiny_model("vit").state_dict())
    assert not any(each.running_variances.any() for each in style_aug_layers(model).values())


@pytest.mark.parametrize("saved_sites", [[0], [0, 2], [2, 3], [0, 1, 2]])
def test_checkpoint_for_other_sites_raises(saved_sites):
    with pytest.raises(RuntimeError, match=r"(Missing|Unexpected) key.*blocks\.\d\.style_aug"):
        build_trained_model([0, 1]).load_state_dict(build_trained_model(saved_sites).state_dict())


def test_checkpoint_wrappers_change_neither_site_names_nor_keys():
    saved, loaded = build_trained_model(), build_trained_model()
    for index, block in enumerate(loaded.blocks):
        loaded.blocks[index] = checkpoint_wrapper(block)
    loaded.load_state_dict(saved.state_dict())
    assert list(style_aug_layers(loaded)) == list(style_aug_layers(saved))
    assert_close(loaded.state_dict(), saved.state_dict())
    assert_close(get_plain_state_dict(loaded), get_plain_state_dict(saved))


def test_keys_of_release_0_1_0_load_by_site_order():
    saved, loaded = (nn.Sequential(build_trained_model([2, 0])) for _ in range(2))
    state = get_plain_state_dict(saved)
    for index, layer in enumerate(style_aug_layers(saved).values()):
        state[f"0.style_aug.{index}.running_variances"] = layer.running_variances
    loaded.load_state_dict(state)
    assert_close(loaded.state_dict(), saved.state_dict())
    for sites in ([2], [2, 0, 1]):
        with pytest.raises(RuntimeError, match="style_aug"):
            nn.Sequential(build_trained_model(sites)).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_restores_a_compiled_model(tmp_path):
    saved, loaded = build_trained_model(), build_trained_model()
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    compiled = torch.compile(loaded, backend="eager")
    state = {key: torch.empty_like(each) for key, each in get_model_state_dict(compiled).items()}
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(compiled, state)
    assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("get_state", [nn.Module.state_dict, get_plain_state_dict])
def test_model_built_on_the_meta_device_loads(get_state, assign):
    saved, images = build_trained_model(), sample_images()
    with torch.device("meta"):
        loaded = insert_style_aug(build_tiny_model("vit"), p=1.0)
    assert all(each.is_meta for each in loaded.buffers())
    if not assign:
        loaded.to_empty(device="cpu")
    state = {key: each.clone() for key, each in get_state(saved).items()}
    loaded.load_state_dict(state, assign=assign)
    saved.load_state_dict(state)
    assert torch.equal(*[(torch.manual_seed(1), each(images))[1] for each in (saved, loaded)])
