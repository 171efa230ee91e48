import math
import os

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from ossdg_components import HED, DexiNed, EdgeMap, suppress_background

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
every_filter = pytest.mark.parametrize("detector", ["sobel", "canny"])


def normalise_pixels(pixels):
    return (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


def create_unnormalised_edge_map(detector="sobel"):
    return EdgeMap(detector, mean=[0.0] * 3, std=[1.0] * 3)


def compute_sobel_reference(pixels):
    grey = 0.299 * pixels[0] + 0.587 * pixels[1] + 0.114 * pixels[2]
    height, width = grey.shape
    strength, taps = torch.zeros_like(grey), ((-1, 1), (0, 2), (1, 1))

    def get_pixel(y, x):
        return grey[min(max(y, 0), height - 1), min(max(x, 0), width - 1)]

    for y in range(height):
        for x in range(width):
            dx = sum(w * (get_pixel(y + d, x + 1) - get_pixel(y + d, x - 1)) for d, w in taps)
            dy = sum(w * (get_pixel(y + 1, x + d) - get_pixel(y - 1, x + d)) for d, w in taps)
            strength[y, x] = math.hypot(dx, dy)
    return (1 - strength / strength.max()).expand(3, -1, -1)


def test_sobel_matches_its_equation():
    pixels = torch.rand(1, 3, 6, 7, dtype=torch.float64)
    assert_close(create_unnormalised_edge_map()(pixels)[0], compute_sobel_reference(pixels[0]))


@every_filter
def test_constant_image_has_no_edges(detector):
    edges = EdgeMap(detector, mean=MEAN, std=STD)(
        normalise_pixels(torch.full((1, 3, 16, 16), 0.37))
    )
    assert_close(edges, normalise_pixels(torch.ones(1, 3, 16, 16)), atol=1e-4, rtol=0)


@every_filter
def test_edges_ignore_normalisation_autocast_and_the_batch(detector):
    pixels = torch.rand(3, 3, 4, 4).repeat_interleave(4, 2).repeat_interleave(4, 3)
    pixels = pixels + 0.05 * torch.rand_like(pixels)
    pixels[0] *= 0.5
    expected = create_unnormalised_edge_map(detector)(pixels)
    assert expected.min() < 0.01
    actual = EdgeMap.for_model(timm.create_model("resnet10t"), detector)(normalise_pixels(pixels))
    assert_close(actual, normalise_pixels(expected), atol=1e-4, rtol=0)
    assert_close(create_unnormalised_edge_map(detector)(pixels[:1]), expected[:1])
    with torch.autocast("cpu"):
        assert_close(create_unnormalised_edge_map(detector)(pixels), expected)


def test_p_invert_inverts_whole_images_in_training():
    edges, pixels = EdgeMap(mean=[0.0] * 3, std=[1.0] * 3, p_invert=0.3), torch.rand(100, 3, 4, 4)
    plain, actual = create_unnormalised_edge_map()(pixels), edges(pixels)
    inverted = (actual != plain).flatten(1).any(1)
    assert 15 < inverted.sum() < 45
    assert_close(actual[inverted], 1 - plain[inverted])
    assert torch.equal(edges.eval()(pixels), plain)


def test_custom_detector_module_is_frozen():
    detector = nn.Sequential(nn.Conv2d(3, 1, 1), nn.BatchNorm2d(1), nn.Sigmoid())
    edges, pixels = create_unnormalised_edge_map(detector).train(), torch.rand(2, 3, 4, 4)
    assert_close(edges(pixels), 1 - detector(pixels).expand(-1, 3, -1, -1))
    assert not detector.training
    assert not detector[0].weight.requires_grad


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("construction_device", ["meta", "cpu"])
@pytest.mark.parametrize("create_detector", [lambda: "sobel", lambda: nn.Conv2d(3, 1, 1)])
def test_normalisation_survives_the_meta_device(create_detector, construction_device, assign):
    original, images = EdgeMap(create_detector(), mean=MEAN, std=STD), torch.randn(2, 3, 4, 4)
    with torch.device(construction_device):
        restored = EdgeMap(create_detector(), mean=MEAN, std=STD).to("meta")
    if not assign:
        restored.to_empty(device="cpu")
    restored.load_state_dict(original.state_dict(), assign=assign)
    assert_close(restored(images), original(images))
    assert_close(restored.mean.flatten(), torch.tensor(MEAN))


@every_filter
@pytest.mark.parametrize("features_only", [False, True])
def test_one_channel_model_gets_one_channel_edges(detector, features_only):
    model = timm.create_model("resnet10t", in_chans=1, features_only=features_only)
    pixels, mean, std = torch.rand(2, 1, 8, 8), sum(MEAN) / 3, sum(STD) / 3
    expected = (EdgeMap(detector, mean=[0], std=[1])(pixels) - mean) / std
    assert_close(EdgeMap.for_model(model, detector)((pixels - mean) / std), expected)


def test_four_channel_model_raises_value_error():
    with pytest.raises(ValueError, match="1 or 3 input channels, got 4"):
        EdgeMap.for_model(timm.create_model("test_resnet", in_chans=4))


@pytest.mark.parametrize("detector_class", [HED, DexiNed])
def test_learned_detector_treats_grey_as_rgb_after_meta_construction(detector_class):
    original, grey = detector_class().eval(), torch.rand(1, 1, 16, 16)
    with torch.device("meta"):
        restored = detector_class().eval()
    restored.load_state_dict(original.state_dict(), assign=True)
    assert_close(restored(grey), original(grey.expand(-1, 3, -1, -1)))


@pytest.mark.parametrize("detector", ["sobel", nn.Conv2d(3, 1, 1)])
def test_views_are_traceable_by_fx(detector):
    edge_map, images = EdgeMap(detector, mean=MEAN, std=STD), torch.randn(2, 3, 4, 4)
    assert_close(torch.fx.symbolic_trace(edge_map)(images), edge_map(images))
    graph = torch.fx.symbolic_trace(lambda images, masks: suppress_background(images, masks))
    assert_close(graph(images, images[:, 0] > 0), images * (images[:, :1] > 0))


@pytest.mark.parametrize("fill", [2, [2.0] * 3, torch.tensor(2.0), torch.full((3,), 2.0).numpy()])
def test_fill_is_a_scalar_or_one_value_per_channel(fill):
    images, masks = torch.randn(1, 3, 2, 2), torch.zeros(1, 2, 2)
    assert_close(suppress_background(images, masks, fill=fill), torch.full_like(images, 2))
    assert suppress_background(images.to("meta"), masks.to("meta"), fill=fill).is_meta
    with pytest.raises(ValueError, match="fill must have 1 or 3 values, got 2"):
        suppress_background(images, masks, fill=[1, 2])


def test_hed_loads_the_published_layout_and_follows_its_formula(tmp_path):
    weights, inputs = {"norm": 100 * torch.rand(1, 3, 1, 1)}, 3
    pixels = torch.rand(1, 3, 32, 48)
    features, total = pixels * 255 - weights["norm"], 0
    for n, (width, depth) in enumerate(((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)), 1):
        features = features if n == 1 else nn.MaxPool2d(2)(features)
        layers = {}
        for j in range(depth):
            layers[f"convs.{j}"], inputs = nn.Conv2d(inputs, width, 3, padding=1), width
            features = layers[f"convs.{j}"](features).relu()
        layers["projection"] = nn.Conv2d(width, 1, 1)
        total = total + nn.Upsample((32, 48), mode="bilinear")(layers["projection"](features))
        for name, layer in layers.items():
            weights |= layer.state_dict(prefix=f"block{n}.{name}.")
    torch.save(weights, tmp_path / "hed.pth")
    assert_close(HED.pretrained(tmp_path / "hed.pth")(pixels), (total / 5).sigmoid())


def test_dexined_loads_kornia_keys_and_accepts_any_size(tmp_path):
    from kornia.models.dexined import DexiNed as Network

    network, pixels = Network(pretrained=False).eval(), torch.rand(1, 3, 32, 32)
    torch.save(network.state_dict(), tmp_path / "dexined.pth")
    detector = DexiNed.pretrained(tmp_path / "dexined.pth")
    bgr = 255 * pixels[:, [2, 1, 0]] - torch.tensor([103.939, 116.779, 123.68])[:, None, None]
    assert_close(detector(pixels), network(bgr).sigmoid())
    assert create_unnormalised_edge_map(detector)(torch.rand(1, 3, 21, 35)).shape == (1, 3, 21, 35)


def test_weights_file_cannot_execute_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"norm": Payload()}, tmp_path / "hed.pth")
    with pytest.raises(ValueError, match="must hold the weights of ControlNetHED"):
        HED.pretrained(tmp_path / "hed.pth")
    assert not (tmp_path / "ran").exists()


def test_failed_download_raises_value_error(monkeypatch):
    def raise_connection_error(*arguments):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    with pytest.raises(ValueError, match=r"Cannot download HED.*'sobel'"):
        HED.pretrained()


def test_suppression_matches_its_equation():
    images, masks = torch.randn(2, 3, 4, 4).double(), torch.rand(2, 1, 4, 4).double()
    fill = torch.tensor([1.0, 2.0, 3.0])[:, None, None]
    expected = masks * images + (1 - masks) * fill
    assert_close(suppress_background(images, masks, fill=[1, 2, 3]), expected)
    as_bytes = (masks[:, 0] > 0.5).byte() * 255
    assert_close(suppress_background(images, as_bytes), images * (masks > 0.5))
    assert torch.autograd.gradcheck(
        lambda x: suppress_background(x, masks), images.requires_grad_()
    )
    with pytest.raises(ValueError, match="masks must have shape"):
        suppress_background(images, masks[:1])
    with pytest.raises(ValueError, match="between 0 and 1"):
        suppress_background(images, masks * 255)
