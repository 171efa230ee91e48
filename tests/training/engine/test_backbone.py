import pytest
import timm
import torch
from torch.testing import assert_close

from ossdg_components.training import Settings
from ossdg_components.training.engine.backbone import build_backbone
from ossdg_components.training.engine.weights import resolve_timm_name


def build(**settings):
    return build_backbone(Settings(**{"image_size": 32} | settings), torch.device("cpu"))


@pytest.mark.parametrize("prefix", ["", "model.", "encoder.model.", "module.backbone."])
def test_weights_file_loads_under_any_prefix(prefix, tmp_path):
    weights = timm.create_model("test_resnet", num_classes=0).state_dict()
    content = {prefix + key: value for key, value in weights.items()} | {"head.bias": torch.ones(2)}
    torch.save({"state_dict": content}, file := tmp_path / "weights.pth")
    assert_close(
        build(backbone="test_resnet", pretrained=str(file)).encoder.model.state_dict(), weights
    )


def test_weights_file_that_lacks_weights_is_rejected(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    contents = {
        "lacks": {key: value for key, value in weights.items() if "layer3" not in key},
        "lacks .* test_resnet": timm.create_model("test_vit").state_dict(),
        "two models": {p + k: v for k, v in weights.items() for p in ("student.", "teacher.")},
    }
    for message, content in contents.items():
        torch.save(content, file := tmp_path / "weights.pth")
        with pytest.raises(ValueError, match=message):
            build(backbone="test_resnet", pretrained=str(file))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", "resnet18.tv_in1k"),
        ("resnet18.a1_in1k", "resnet18.a1_in1k"),
        ("vit_base_patch32_clip_224.openai", "vit_base_patch32_clip_quickgelu_224.openai"),
        ("vit_base_patch16_clip_224.laion2b", "vit_base_patch16_clip_224.laion2b"),
    ],
)
def test_name_resolves_to_the_model_that_its_weights_need(name, expected):
    assert resolve_timm_name(name, True)[0] == expected


def test_hub_name_resolves_to_an_architecture_that_builds_offline(monkeypatch):
    config = {}, "test_vit", {"depth": 2}
    monkeypatch.setattr(timm.models, "load_model_config_from_hf", lambda name: config)
    backbone = build(backbone="hf-hub:owner/model", pretrained=False)
    assert (backbone.name, len(backbone.encoder.model.blocks)) == ("test_vit", 2)


def test_vit_sees_the_last_pixel_at_any_image_size():
    backbone = build(backbone="test_vit3", pretrained=False, image_size=40)
    assert backbone.preprocessing.size == 48
    images = torch.randn(1, 3, 48, 48, requires_grad=True)
    backbone.encoder(images).pooled[0, 0].backward()
    assert images.grad[..., -1, -1].any()


def test_unusable_image_size_is_named():
    with pytest.raises(ValueError, match="image_size"):
        build(backbone="maxvit_pico_rw_256", pretrained=False, image_size=112)
