"""insert_style_aug changes nothing but the training outputs, and validates its arguments."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.timm_families import check_model
from ossdg_components import (
    DSU,
    EFDMix,
    GlobalProbStyleAug,
    MixStyle,
    StyleLayer,
    feature_sites,
    insert_style_aug,
    remove_style_aug,
    style_aug_disabled,
    style_aug_layers,
)
from ossdg_components.backbones.attachment import get_plain_state_dict
from tests.support.models import (
    TINY_MODELS,
    Block,
    OwnModel,
    build_tiny_model,
    sample_images,
    were_all_layers_applied,
)


@pytest.mark.parametrize("family", TINY_MODELS)
def test_insertion_preserves_modes_state_and_eval_outputs(family):
    model, images = build_tiny_model(family), sample_images()
    next(model.children()).eval()
    plain, modes = copy.deepcopy(model), {each: each.training for each in model.modules()}
    attribute_names = [set(vars(each)) for each in model.modules()]
    random_state = torch.get_rng_state()
    assert insert_style_aug(model, p=1.0) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert {each: each.training for each in modes} == modes
    assert_close(get_plain_state_dict(model), plain.state_dict(), atol=0, rtol=0)
    assert torch.equal(model.eval()(images), plain.eval()(images))
    assert were_all_layers_applied(model, images)
    plain.load_state_dict(remove_style_aug(model).state_dict())
    assert [set(vars(each)) for each in model.modules()] == attribute_names


@pytest.mark.parametrize("layer_class", [GlobalProbStyleAug, DSU, MixStyle, EFDMix])
def test_inserted_layer_equals_one_placed_by_hand(layer_class):
    first, second, images = Block(3, 4), Block(4, 4), sample_images()
    by_hand = nn.Sequential(first, layer_class(4, p=1.0), second)
    inserted = copy.deepcopy(nn.Sequential(first, second))
    insert_style_aug(inserted, "0", layer=layer_class, p=1.0)
    outputs = [(torch.manual_seed(1), each(images))[1] for each in (by_hand, inserted)]
    assert torch.equal(*outputs)
    with style_aug_disabled(inserted):
        assert torch.equal(inserted(images), second(first(images)))


def test_layers_inserted_after_eval_are_the_identity():
    model, images = build_tiny_model("resnet").eval(), sample_images()
    expected = model(images)
    assert torch.equal(insert_style_aug(model, p=1.0)(images), expected)


def test_layers_inserted_in_inference_mode_can_train():
    model = OwnModel()
    with torch.inference_mode():
        insert_style_aug(model, p=1.0)
    assert were_all_layers_applied(model, sample_images())


@pytest.mark.parametrize("name", ["pit_ti_224", "crossvit_tiny_240", "test_byobnet", "regnetx_002"])
def test_timm_family_passes_the_compatibility_checks(name):
    assert check_model(name)["Default sites"]


def test_sites_are_chosen_by_name_index_or_object():
    model = build_tiny_model("resnet")
    insert_style_aug(model, ["maxpool", -1, feature_sites(model)[2]])
    assert list(style_aug_layers(model)) == ["maxpool", "layer4", "layer2"]


@pytest.mark.parametrize("layer", [GlobalProbStyleAug, partial(GlobalProbStyleAug, decay=0.5)])
def test_options_take_a_value_for_each_site(layer):
    model = build_tiny_model("resnet")
    insert_style_aug(model, layer=layer, p=(0.1, 0.2, 0.3), eps={"layer2": 1e-3}, decay=0.9)
    assert [(each.p, each.eps, each.decay) for each in style_aug_layers(model).values()] == [
        (0.1, 1e-6, 0.9),
        (0.2, 1e-3, 0.9),
        (0.3, 1e-6, 0.9),
    ]


def test_sequence_valued_option_reaches_every_layer_unchanged():
    class Scale(StyleLayer):
        def __init__(self, num_channels, *, bounds=(0.5, 2.0), **options):
            super().__init__(num_channels, **options)
            self.bounds = bounds

        def augment(self, features):
            return features * self.bounds[0]

    model = insert_style_aug(OwnModel(), [0, 1], layer=Scale, bounds=(1, 3), p=[0.0, 1.0])
    layers = style_aug_layers(model).values()
    assert [(each.bounds, each.p) for each in layers] == [((1, 3), 0.0), ((1, 3), 1.0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"after": ["blocks.0", "blocks.9"]}, "not a module of the model. Valid sites: 0: 'blocks"),
        ({"after": "spare"}, "runs 0 times"),
        ({"after": "head"}, "returns no feature map"),
        ({"after": "blocks.0.norm"}, "SyncBatchNorm"),
        ({"after": 7}, "out of range"),
        ({"after": [0, "blocks.0"]}, "the same site"),
        ({"after": []}, "at least one"),
        ({"after": [0, 1], "p": [0.5]}, "one value for each of the 2 sites"),
        ({"after": [0, 1], "p": [0.5, 2.0]}, "p must be between 0 and 1"),
        ({"p": {"blocks.7": 0.5}}, "not among the sites"),
        ({"example_input": torch.zeros(2, 5, 8, 8)}, "example_input must be one that the model"),
    ],
)
def test_invalid_argument_raises_before_any_change(arguments, message):
    model = OwnModel()
    modules = list(model.modules())
    with pytest.raises(ValueError, match=message):
        insert_style_aug(model, **arguments)
    assert list(model.modules()) == modules
    assert not any("forward" in vars(each) for each in modules)


def test_unsupported_models_raise_value_error():
    with pytest.raises(ValueError, match="has no site"):
        insert_style_aug(nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2)))
    with pytest.raises(ValueError, match="already has"):
        insert_style_aug(insert_style_aug(OwnModel()).blocks[0])
    with pytest.raises(ValueError, match="Insert the layers before"):
        insert_style_aug(torch.compile(OwnModel(), backend="eager"))


def test_data_parallel_replication_raises():
    with pytest.raises(RuntimeError, match="Use DistributedDataParallel"):
        [each._replicate_for_data_parallel() for each in insert_style_aug(OwnModel()).modules()]
