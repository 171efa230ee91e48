import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from ossdg_components import ClipMasker, MaskCache, SaliencyMasker, load_mask
from ossdg_components.views import mask_cache
from ossdg_components.views.clip_masks import TEMPLATES
from tests.support.encoded_images import create_exif

LEFT_HALF = np.tile(np.arange(16) < 8, (8, 1)).astype(np.uint8) * 255


class BrightnessMasker:
    fingerprint = "brightness"
    image_count = 0

    def __init__(self, convert=lambda masks: masks):
        self.convert = convert

    def __call__(self, images, class_names):
        self.image_count += len(images)
        return self.convert(images[:, :1] > 0.5)


def test_mask_is_computed_once_and_again_after_any_change(tmp_path, monkeypatch):
    image, masker = tmp_path / "a.png", BrightnessMasker()
    cache = MaskCache(masker, tmp_path / "cache")
    Image.new("L", (8, 8), 255).save(image)
    for _ in range(2):
        assert load_mask(cache.files([image, image], ["dog", "dog"])[1], 4).all()
    assert masker.image_count == 1
    Image.new("L", (8, 8), 0).save(image)
    assert not load_mask(cache.files([image], ["dog"])[0]).any()
    cache.files([image], ["cat"])
    cache.files([image], ["cat"], value_range=(0, 9))
    masker.fingerprint = "other"
    cache.files([image], ["cat"])
    monkeypatch.setattr(mask_cache, "DECODER_VERSION", -1)
    cache.files([image], ["cat"])
    assert masker.image_count == 6


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-30], lambda data: data[:-30] + bytes(30)]
)
def test_damaged_mask_is_computed_again(damage, tmp_path):
    cache = MaskCache(BrightnessMasker(), tmp_path)
    (file,) = cache.files([LEFT_HALF], ["dog"])
    file.write_bytes(damage(file.read_bytes()))
    assert load_mask(cache.files([LEFT_HALF], ["dog"])[0]).float().mean() == 0.5


def test_unwritable_cache_still_gives_masks(tmp_path):
    (tmp_path / "file").touch()
    (file,) = MaskCache(BrightnessMasker(), tmp_path / "file" / "cache").files([LEFT_HALF], ["dog"])
    assert load_mask(file).float().mean() == 0.5


@pytest.mark.parametrize("orientation", [3, 6])
def test_cached_mask_of_a_rotated_image_is_not_rotated_again(orientation, tmp_path):
    Image.fromarray(LEFT_HALF).save(image := tmp_path / "a.png", exif=create_exif(orientation))
    (file,) = MaskCache(BrightnessMasker(), tmp_path).files([image], ["dog"])
    assert torch.equal(load_mask(file, image=image), load_mask(file))
    assert not load_mask(file)[0, -1, 0]


@pytest.mark.parametrize(
    "convert", [lambda m: m[:, 0], lambda m: m * 0.9 + 0.05, lambda m: m.byte() * 255]
)
def test_masker_may_return_probabilities_integers_or_three_dimensions(convert, tmp_path):
    (file,) = MaskCache(BrightnessMasker(convert), tmp_path).files([LEFT_HALF], ["dog"])
    assert load_mask(file, 2).tolist() == [[[True, False]] * 2]


@pytest.mark.parametrize("convert", [lambda m: m * 12.0 - 6, lambda m: m.expand(-1, 2, -1, -1)])
def test_logits_or_several_channels_are_rejected(convert, tmp_path):
    with pytest.raises(ValueError, match="masker must return"):
        MaskCache(BrightnessMasker(convert), tmp_path).files([LEFT_HALF], ["dog"])


def test_clip_fingerprint_follows_the_content_of_a_weights_file(tmp_path):
    (weights := tmp_path / "weights.safetensors").write_bytes(b"first")
    first = ClipMasker(pretrained=str(weights)).fingerprint
    weights.write_bytes(b"second")
    assert ClipMasker(pretrained=str(weights)).fingerprint != first


@pytest.mark.parametrize(("tag", "expected"), [("openai", True), ("laion2b_s34b_b88k", False)])
def test_clip_uses_the_activation_of_its_weights(tag, expected, monkeypatch):
    options = {}
    monkeypatch.setattr(
        "open_clip.create_model", lambda _, **given: options.update(given) or torch.nn.Identity()
    )
    assert ClipMasker("ViT-B-16", pretrained=tag)._clip is not None
    assert options["force_quick_gelu"] is expected


@torch.no_grad()
def test_clip_masks_follow_maskclip():
    import open_clip

    clip = open_clip.CLIP(
        16,
        {"layers": 2, "width": 16, "head_width": 8, "patch_size": 8, "image_size": 32},
        {"layers": 1, "width": 16, "heads": 2},
    ).eval()
    tower = clip.visual
    tower.preprocess_cfg = {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    masker, images = ClipMasker(background=["sky", "wall", "hot dog"]), torch.rand(1, 3, 32, 32)
    masker._clip, seen, last = clip, [], tower.transformer.resblocks[-1]
    last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    tower((images - 0.5) / 0.25)
    alone = last.ln_1(seen[0][0, 1:, None])  # attention over one token passes its value through
    patches = tower.ln_post(last.attention(alone)[:, 0]) @ tower.proj
    prompts = [[t.format(word) for t in TEMPLATES] for word in ("hot dog", "sky", "wall")]
    texts = torch.stack([clip.encode_text(open_clip.tokenize(p), True).mean(0) for p in prompts])
    cosines = F.cosine_similarity(texts[:, None], patches, dim=2).view(1, 3, 4, 4)
    expected = F.interpolate(cosines, 32, mode="bilinear").argmax(1, keepdim=True) == 0
    assert torch.equal(masker(images, ["Hot_Dog"]), expected)
    assert 0 < expected.float().mean() < 1


def test_saliency_mask_selects_regions_that_differ_from_the_border():
    masker = SaliencyMasker()
    masker._model = timm.create_model("vit_small_patch14_dinov2", img_size=224, depth=1).eval()
    images = torch.full((1, 3, 224, 224), 0.1)
    images[..., 56:168, 56:182] = 0.9
    assert (masker(images) == (images[:, :1] > 0.5)).float().mean() > 0.98
