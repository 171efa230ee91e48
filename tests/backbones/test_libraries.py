"""Default sites and training in other libraries' segmenters, detectors and towers."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torchvision.models import detection, resnet, segmentation, video

from ossdg_components import insert_style_aug, remove_style_aug, style_aug_layers
from tests.support.models import is_deterministic, sample_images, were_all_layers_applied

pytestmark = pytest.mark.filterwarnings("ignore")
RESNET_SITES = ["layer1", "layer2", "layer3"]
TRANSFORMER_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
VISION_CONFIG = {**TRANSFORMER_CONFIG, "image_size": 64, "patch_size": 16}


def check_default_sites(model, prefix, sites, *inputs, example_input=None, **options):
    insert_style_aug(model, example_input=example_input, p=1.0)
    assert list(style_aug_layers(model)) == [f"{prefix}{site}" for site in sites]
    assert were_all_layers_applied(model, *inputs, **options)


@pytest.mark.parametrize("block_count", [1, 2])
@pytest.mark.parametrize(
    "build_model", [segmentation.fcn._fcn_resnet, segmentation.deeplabv3._deeplabv3_resnet]
)
def test_torchvision_segmenter_with_dilated_resnet(build_model, block_count):
    backbone = resnet.ResNet(
        resnet.Bottleneck,
        [1, 1, block_count, block_count],
        width_per_group=4,
        replace_stride_with_dilation=[False, True, True],
    )
    model, images = build_model(backbone, 2, aux=True), sample_images(2, size=32)
    check_default_sites(model, "backbone.", RESNET_SITES, images, example_input=images)


def test_torchvision_segmenter_with_dilated_mobilenet():
    model = segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    check_default_sites(model, "backbone.", [3, 6, 12], sample_images(2))


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize("detector_class", [detection.FasterRCNN, detection.RetinaNet])
def test_torchvision_detector_trains_on_lists_with_targets(detector_class, has_example):
    body = resnet.ResNet(resnet.BasicBlock, [1] * 4)
    backbone = detection.backbone_utils._resnet_fpn_extractor(body, 5)
    limits = {"rpn_post_nms_top_n_test": 4, "box_batch_size_per_image": 4}
    model = detector_class(backbone, 2, min_size=64, max_size=64, **limits)
    images = [torch.rand(3, 50, 60), torch.rand(3, 64, 40)]
    targets = [{"boxes": torch.tensor([[4.0, 4, 30, 30]]), "labels": torch.tensor([1])}] * 2
    example = (images, targets) if has_example else None
    check_default_sites(
        model, "backbone.body.", RESNET_SITES, images, targets, example_input=example
    )


def test_torchvision_video_models():
    clips = torch.randn(2, 3, 4, 64, 64)
    model = video.SwinTransformer3d([2, 4, 4], 8, [1] * 4, [1] * 4, [2, 2, 2])
    check_default_sites(model, "features.", [0, 2, 4], clips, example_input=clips)
    assert {each.layout for each in style_aug_layers(model).values()} == {"NDHWC"}


@pytest.mark.parametrize(
    ("architecture", "encoder", "sites"),
    [
        ("unet", "resnet18", RESNET_SITES),
        ("fpn", "resnet18", RESNET_SITES),
        ("deeplabv3", "resnet18", RESNET_SITES),
        ("pspnet", "resnet18", RESNET_SITES[:2]),  # it runs no later stage
        ("deeplabv3", "mobilenet_v2", ["features.3", "features.6", "features.13"]),
        ("unet", "tu-resnet10t", [f"model.{site}" for site in RESNET_SITES]),
    ],
)
def test_segmentation_models_pytorch(architecture, encoder, sites):
    import segmentation_models_pytorch as smp

    model, images = smp.create_model(architecture, encoder, None), sample_images(2)
    check_default_sites(model, "encoder.", sites, images, example_input=images)


@pytest.fixture
def monai_nets(monkeypatch):
    # MONAI 1.6 applies this decorator on import, and torch 2.16 no longer has it.
    monkeypatch.setattr(torch.jit, "interface", lambda cls: cls, raising=False)
    from monai.networks import nets

    return nets


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("level_count", [3, 5])
def test_monai_unet(monai_nets, rank, level_count):
    widths, strides = (2, 2, 4, 4, 8)[:level_count], [2] * (level_count - 1)
    model = monai_nets.UNet(rank, 1, 2, widths, strides, num_res_units=level_count // 2 - 1)
    sites = ["0", "1.submodule.0", "1.submodule.1.submodule.0"][: level_count - 2]
    check_default_sites(model, "model.", sites, torch.randn(2, 1, *[32] * rank))


def test_monai_encoders_that_are_not_nested(monai_nets):
    images, widths = sample_images(2, 1, 32), (4, 4, 8, 8, 16, 4)
    for model, sites in (
        (monai_nets.BasicUNet(2, features=widths), ["down_1", "down_2", "down_3"]),
        (monai_nets.BasicUNetPlusPlus(2, features=widths), ["conv_1_0", "conv_2_0", "conv_3_0"]),
        (monai_nets.SegResNet(2), ["down_layers.0", "down_layers.1", "down_layers.2"]),
    ):
        check_default_sites(model, "", sites, images, example_input=images)


def test_open_clip_gets_layers_in_the_image_tower_alone():
    import open_clip

    model = open_clip.CLIP(
        16,
        {"image_size": 64, "layers": 8, "width": 64, "patch_size": 16},
        {"layers": 12, "width": 16, "heads": 2, "vocab_size": 9, "context_length": 17},
    )
    inputs = sample_images(2), torch.ones(2, 17, dtype=torch.long)
    prefix = "visual.transformer.resblocks."
    check_default_sites(model, prefix, [1, 3, 5], *inputs, example_input=inputs)


def test_transformers_clip_takes_keyword_arguments():
    import transformers

    config = transformers.CLIPConfig(text_config=TRANSFORMER_CONFIG, vision_config=VISION_CONFIG)
    inputs = {"input_ids": torch.ones(2, 17, dtype=torch.long), "pixel_values": sample_images(2)}
    model, prefix = transformers.CLIPModel(config), "vision_model.encoder.layers."
    check_default_sites(model, prefix, [1, 3, 5], example_input=inputs, **inputs)


def test_transformers_swin_whose_stages_downsample_last():
    import transformers

    config = transformers.SwinConfig(
        image_size=64, embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2
    )
    model = transformers.SwinModel(config)
    check_default_sites(model, "encoder.layers.", [0, 1, 2], sample_images(2))


def build_transformers_vit():
    import transformers

    return transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG))


def test_save_pretrained_writes_a_plain_model(tmp_path):
    model, images = build_transformers_vit(), sample_images()
    check_default_sites(model, "vit.layers.", [1, 3, 5], images)
    model.save_pretrained(tmp_path)
    loaded, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(loaded(images).logits, model.eval()(images).logits)
    assert not remove_style_aug(model)._keys_to_ignore_on_save


@pytest.mark.parametrize("is_inserted_first", [False, True])
def test_merged_lora_model_follows_eval_and_becomes_plain(is_inserted_first):
    import peft

    plain, images = build_transformers_vit(), sample_images()
    model = copy.deepcopy(plain)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    if is_inserted_first:
        model = peft.get_peft_model(insert_style_aug(model, p=1.0), config)
    else:
        model = insert_style_aug(peft.get_peft_model(model, config), p=1.0)
    assert list(style_aug_layers(model)) == [f"base_model.model.vit.layers.{i}" for i in (1, 3, 5)]
    assert were_all_layers_applied(model, images)
    merged = model.merge_and_unload().eval()
    assert is_deterministic(lambda images: merged(images).logits, images)
    expected = merged(images).logits
    plain.load_state_dict(remove_style_aug(merged).state_dict())
    assert_close(plain.eval()(images).logits, expected)
