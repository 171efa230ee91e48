"""Sites in timm's and torchvision's classifiers, and in users' own networks."""

import warnings

import pytest
import timm
import torch
import torchvision
from torch import nn

from ossdg_components import feature_sites, insert_style_aug, style_aug_layers
from tests.support.models import (
    Block,
    OwnModel,
    build_tiny_model,
    sample_images,
    were_all_layers_applied,
)


def describe_layers(model):
    layers = style_aug_layers(model)
    return list(layers), {(each.layout, each.num_prefix_tokens) for each in layers.values()}


@pytest.mark.parametrize(
    ("family", "sites", "layout"),
    [
        ("resnet", ["layer1", "layer2", "layer3"], ("NCHW", 0)),
        ("convnext", ["stages.0", "stages.1", "stages.2"], ("NCHW", 0)),
        ("vit", ["blocks.0", "blocks.1", "blocks.2"], ("NLC", 3)),
        ("swin", ["layers.0", "layers.1", "layers.2"], ("NHWC", 0)),
    ],
)
def test_default_sites(family, sites, layout):
    assert describe_layers(insert_style_aug(build_tiny_model(family))) == (sites, {layout})


@pytest.mark.parametrize("family", ["resnet", "efficientnet", "vit", "swin"])
def test_features_only_with_five_channels(family):
    model = insert_style_aug(build_tiny_model(family, features_only=True, in_chans=5), p=1.0)
    assert were_all_layers_applied(model, sample_images(channels=5))


@pytest.mark.parametrize(
    ("family", "options", "sites"),
    [
        ("resnet", {"out_indices": (1, 2, 3)}, ["layer1", "layer2", "layer3"]),
        ("resnet", {"out_indices": (2,)}, ["layer1", "layer2"]),
        ("resnet", {"output_stride": 8}, ["layer1", "layer2", "layer3"]),
        ("convnext", {"out_indices": (0, 1)}, ["stages_0", "stages_1"]),
        ("vit", {"out_indices": (1,)}, ["model.blocks.0", "model.blocks.1"]),
    ],
)
def test_features_only_keeps_the_plain_backbones_sites(family, options, sites):
    model = insert_style_aug(build_tiny_model(family, features_only=True, **options))
    assert list(style_aug_layers(model)) == sites


def test_backbone_cut_to_its_stem_raises():
    with pytest.raises(ValueError, match=r"after must name the sites\. Valid sites: 0: 'act1'"):
        insert_style_aug(timm.create_model("resnet10t", features_only=True, out_indices=(0,)))


def test_layers_accept_other_sizes_than_the_traced_one():
    model = insert_style_aug(build_tiny_model("vit", dynamic_img_size=True), p=1.0)
    assert were_all_layers_applied(model, torch.randn(3, 3, 32, 96))


def test_layout_is_found_when_channels_equal_both_sides():
    for model, layout in (
        (build_tiny_model("swin", embed_dim=16, num_heads=(1,) * 4), "NHWC"),
        (build_tiny_model("resnet"), "NCHW"),
    ):
        sites = feature_sites(model)
        assert any(site.channels == 64 // site.stride for site in sites)
        assert {site.layout for site in sites} == {layout}


@pytest.mark.parametrize(
    ("build_model", "strides"),
    [
        (torchvision.models.resnet18, [4, 8, 16]),
        (torchvision.models.mobilenet_v3_small, [4, 8, 16]),
        (lambda: torchvision.models.DenseNet(4, (1, 1, 1, 1), 8), [4, 8, 16]),
        (lambda: torchvision.models.VisionTransformer(64, 16, 4, 2, 8, 8), [16, 16, 16]),
        (
            lambda: torchvision.models.SwinTransformer([4, 4], 8, [1] * 4, [1] * 4, [2, 2]),
            [4, 8, 16],
        ),
    ],
)
def test_torchvision_classifiers(build_model, strides):
    model = build_model()
    site_strides = {site.name: site.stride for site in feature_sites(model)}
    insert_style_aug(model, p=1.0)
    assert [site_strides[name] for name in style_aug_layers(model)] == strides
    assert were_all_layers_applied(model, sample_images())


def test_last_stage_of_one_position_is_still_a_stage():
    model = insert_style_aug(torchvision.models.resnet18(), example_input=sample_images(size=32))
    assert list(style_aug_layers(model)) == ["layer1", "layer2", "layer3"]


@pytest.mark.parametrize("is_keyword", [False, True])
def test_model_with_further_arguments(is_keyword):
    class Scaled(OwnModel):
        def forward(self, images, scale):
            return super().forward(images * scale)

    with pytest.raises(ValueError, match="Pass example_input"):
        insert_style_aug(Scaled())
    example = {"scale": 2.0, "images": sample_images()} if is_keyword else (sample_images(), 2.0)
    model = insert_style_aug(Scaled(), example_input=example, p=1.0)
    assert list(style_aug_layers(model)) == ["blocks.0"]
    assert were_all_layers_applied(model, sample_images(), 2.0)


def test_long_skip_connections_do_not_hide_stages():
    class Pyramid(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList(Block(3, 3) for _ in range(6))
            self.pools = nn.ModuleList(nn.AdaptiveAvgPool2d(1) for _ in range(6))

        def forward(self, features):
            maps = [features := block(features) for block in self.down]
            return sum(pool(each) for pool, each in zip(self.pools, maps, strict=True))

    assert list(style_aug_layers(insert_style_aug(Pyramid()))) == ["down.1", "down.2", "down.3"]


@pytest.mark.parametrize(
    "build_encoder",
    [lambda: build_tiny_model("resnet"), lambda: nn.Sequential(*(Block(3, 3) for _ in range(4)))],
)
def test_parallel_encoders_raise_and_list_both(build_encoder):
    class TwoStreams(nn.ModuleDict):
        def forward(self, images):
            return self.left(images) + self.right(images)

    model = TwoStreams({"left": build_encoder(), "right": build_encoder()})
    with pytest.raises(ValueError, match=r"in parallel.*'left\..*'right\."):
        insert_style_aug(model)
    assert were_all_layers_applied(insert_style_aug(model, [1, -2], p=1.0), sample_images())


@pytest.mark.parametrize(("rank", "layout"), [(1, "NCL"), (3, "NCDHW")])
@pytest.mark.parametrize("has_example", [False, True])
def test_signals_and_volumes_with_channels_equal_to_length(rank, layout, has_example):
    convolution, widths = getattr(nn, f"Conv{rank}d"), (2, 16, 8, 4, 2)
    model = nn.Sequential(
        *(nn.Sequential(convolution(*widths[i : i + 2], 3, 2, 1), nn.Tanh()) for i in range(4))
    )
    inputs = torch.randn(3, 2, *[32] * rank)
    insert_style_aug(model, example_input=inputs if has_example else None, p=1.0)
    assert describe_layers(model) == (["0", "1", "2"], {(layout, 0)})
    assert were_all_layers_applied(model, inputs)


class Transformer(nn.Module):
    """Eight blocks after ``embedding``, with a class token."""

    def __init__(self, embedding, batch_first):
        super().__init__()
        self.embedding, self.batch_first = embedding, batch_first
        self.class_token = nn.Parameter(torch.randn(1, 1, 16))
        self.norm = nn.LayerNorm(16)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(16, 2, 16, batch_first=batch_first) for _ in range(8))
        )

    def forward(self, inputs):
        tokens = self.embedding(inputs).flatten(2).transpose(1, 2)
        tokens = self.norm(torch.cat([self.class_token.expand(len(inputs), -1, -1), tokens], 1))
        return self.blocks(tokens if self.batch_first else tokens.transpose(0, 1))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("build_embedding", "size"),
    [
        (lambda: nn.Conv1d(3, 16, 4, 4), (60,)),  # 16 tokens of 16 channels
        (lambda: nn.Conv2d(3, 16, 8, 8), (32, 32)),
        (lambda: nn.Conv3d(3, 16, (2, 8, 8), (2, 8, 8)), (6, 16, 16)),
        (lambda: nn.Sequential(Block(3, 4), Block(4, 8), Block(8, 16)), (32, 32)),
    ],
)
def test_transformer_gets_layers_at_three_even_depths(build_embedding, size, batch_first):
    inputs = torch.randn(3, 3, *size)
    model = Transformer(build_embedding(), batch_first)
    insert_style_aug(model, example_input=inputs, p=1.0)
    layout = "NLC" if batch_first else "LNC", 1
    assert describe_layers(model) == (["blocks.1", "blocks.3", "blocks.5"], {layout})
    assert were_all_layers_applied(model, inputs)


def test_tracing_keeps_the_warning_filters_and_other_threads_draws():
    class Observer(OwnModel):
        def forward(self, images):
            filter_lists.append(warnings.filters)
            torch.default_generator.manual_seed(7)  # as another thread might, during the pass
            return super().forward(images + torch.randn_like(images))

    model, filter_lists = Observer(), []
    feature_sites(model)
    assert all(each is warnings.filters for each in filter_lists)
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(7).get_state())
