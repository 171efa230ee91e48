import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from ossdg_components import TimmEncoder
from tests.support.models import TINY_MODELS, Block, OwnModel, build_tiny_model, sample_images


@pytest.mark.parametrize("family", TINY_MODELS)
def test_encoder_returns_the_map_and_the_heads_input(family):
    model, images = build_tiny_model(family).eval(), sample_images()
    encoder = TimmEncoder(model)
    spatial, pooled = encoder(images)
    assert_close(model.get_classifier()(pooled), model(images))
    side = 4 if family == "vit" else 2
    assert spatial.shape == (4, encoder.num_channels, side, side)
    if family in ("resnet", "swin", "efficientnet"):
        assert_close(spatial.mean((2, 3)), pooled)


def test_pooled_width_can_differ_from_the_channel_count():
    encoder = TimmEncoder(timm.create_model("mobilenetv3_small_050", num_classes=0))
    assert (encoder.num_channels, encoder.num_features) == (288, 1024)


def test_tokens_fold_into_the_grid_of_any_image_size():
    encoder = TimmEncoder(build_tiny_model("vit", dynamic_img_size=True))
    assert encoder(torch.randn(3, 3, 32, 96)).spatial.shape == (3, 12, 2, 6)


def test_dropped_patches_raise_even_when_the_rest_form_a_square():
    encoder = TimmEncoder(build_tiny_model("vit", patch_drop_rate=0.75))
    with pytest.raises(ValueError, match="patch_drop_rate=0"):
        encoder(sample_images())
    assert encoder.eval()(sample_images()).spatial.shape == (4, 12, 4, 4)


def test_users_module_may_return_a_map_or_features():
    images = sample_images(size=8)
    encoder = TimmEncoder(block := Block(3, 5))
    assert (encoder.num_channels, encoder.num_features) == (5, 5)
    assert_close(tuple(encoder(images)), (block(images), block(images).mean((2, 3))))
    encoder = TimmEncoder(model := OwnModel())
    assert_close(tuple(encoder(images)), (model(images)[..., None, None], model(images)))


def test_other_return_values_raise():
    with pytest.raises(TypeError, match="without features_only"):
        TimmEncoder(build_tiny_model("resnet", features_only=True))
    with pytest.raises(ValueError, match=r"features \(B, D\) or a map"):
        TimmEncoder(nn.Flatten(2))
    with pytest.raises(ValueError, match="Leave global_pool at its default"):
        TimmEncoder(build_tiny_model("resnet", global_pool="", num_classes=0))


def test_construction_runs_one_image_once():
    model, shapes = build_tiny_model("resnet"), []
    model.conv1.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    TimmEncoder(model)
    assert shapes == [(1, 3, 64, 64)]


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_encoder_built_on_the_meta_device_loads(family):
    saved, images = TimmEncoder(build_tiny_model(family)).eval(), sample_images()
    with torch.device("meta"):
        loaded = TimmEncoder(build_tiny_model(family)).eval()
    loaded.load_state_dict(saved.state_dict(), assign=True)
    assert_close(loaded(images), saved(images))


def test_texture_features_match_float64_formula():
    model, images = timm.create_model("test_vit", num_classes=0).eval(), torch.randn(2, 3, 160, 160)
    plain, encoder = TimmEncoder(model), TimmEncoder(model, texture=True)
    tokens, moments = model._pos_embed(model.patch_embed(images)), 0
    for block in model.blocks[:5]:  # five of its six blocks
        tokens = block(tokens)
        patches = tokens[:, 1:].double()
        patches = (patches - patches.mean(2, True)) / (patches.var(2, False, True) + 1e-5).sqrt()
        moments += torch.cat((patches.mean(1), 2 * patches.std(1, correction=0)), 1)
    texture = moments / moments.norm(dim=1, keepdim=True)
    spatial, pooled = encoder(images)
    assert (encoder.num_features, encoder.num_texture_features) == (64 + 128, 128)
    assert_close(spatial, plain(images).spatial)
    assert_close(pooled, torch.cat((plain(images).pooled, texture.float()), 1))


def test_texture_raises_value_error_for_a_convolutional_model():
    with pytest.raises(ValueError, match="texture needs a timm VisionTransformer"):
        TimmEncoder(timm.create_model("test_resnet", num_classes=0), texture=True)
