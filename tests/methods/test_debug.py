import copy

import pytest
import torch
from torch.testing import assert_close

from examples import debug as example
from ossdg_components import DSU, GlobalProbStyleAug, SmallConvNet, style_aug_layers
from ossdg_components.methods import DEBUG, DEBUGOptions, OpenSetClassifier
from ossdg_components.training import make_settings
from tests.support.models import build_tiny_model, sample_images


def create_batch():
    return sample_images(size=32), torch.tensor([0, 1, 2, 0]), torch.rand(4, 1, 32, 32) > 0.5


def build_method(options):
    return DEBUG(OpenSetClassifier(SmallConvNet(), 3), options)


def test_example_loss_equals_method_loss():
    backbone, (x, labels, masks) = build_tiny_model("resnet", num_classes=0), create_batch()
    options = make_settings("debug", "quick", debug={"label_smoothing": 0.05}).debug
    method = DEBUG(OpenSetClassifier(copy.deepcopy(backbone), 3), options)
    example_method = example.DEBUG(backbone, 3, options.sites)
    example_method.head, example_method.binary_head = method.classifier.head, method.binary_head
    for seed in range(3):
        torch.manual_seed(seed)
        total = sum(method(x, labels, masks).values())
        torch.manual_seed(seed)
        assert_close(total, example_method.loss(x, masks, labels))


@pytest.mark.parametrize(
    ("name", "layer", "views", "terms"),
    [
        ("dsu-ova", DSU, "", "ce ova"),
        ("variant-1", DSU, "", "ce kd ova"),
        ("variant-2", GlobalProbStyleAug, "", "ce ova"),
        ("variant-3", DSU, "suppressed", "ce kd ova"),
        ("variant-4", GlobalProbStyleAug, "", "ce kd ova"),
        ("variant-5", GlobalProbStyleAug, "suppressed", "ce kd ova"),
        ("variant-6", DSU, "edges", "ce ova"),
        ("variant-7", DSU, "suppressed edges", "ce kd ova"),
        ("variant-8", GlobalProbStyleAug, "edges", "ce kd ova"),
        ("domain-expansion", GlobalProbStyleAug, "suppressed", "ce kd"),
        ("boundary-growth", None, "edges", "ce ova"),
        ("debug", GlobalProbStyleAug, "suppressed edges", "ce kd ova"),
    ],
)
def test_ablations_have_the_expected_parts_and_no_unused_parameter(name, layer, views, terms):
    options = make_settings(name, "paper", debug={"sites": None, "detector": "sobel"}).debug
    module, (x, labels, masks) = build_method(options), create_batch()
    losses = module(x, labels, masks)
    assert list(losses) == terms.split()
    assert list(module.views(x, masks)) == views.split()
    assert {type(each) for each in style_aug_layers(module).values()} == {layer} - {None}
    sum(losses.values()).backward()
    assert all(each.grad is not None for each in module.parameters())


@pytest.mark.parametrize("view", ["weak", "strong"])
def test_table_xii_boundary_view_variants(view):
    module, (x, labels, masks) = build_method(DEBUGOptions(boundary_view=view)), create_batch()
    made = module.views(x, masks)[view]
    assert made.shape == x.shape
    assert not torch.allclose(made, x)
    assert module(x, labels, masks)["ova"].isfinite()


def test_weights_scale_their_terms():
    def compute_losses(**options):
        torch.manual_seed(0)
        return build_method(DEBUGOptions(**options))(*create_batch())

    plain, scaled = (
        compute_losses(edge_ce_weight=1),
        compute_losses(kd_weight=0.1, ova_weight=2, edge_ce_weight=3),
    )
    for name, weight in {"ce": 1, "kd": 0.1, "ova": 2, "edge_ce": 3}.items():
        assert_close(scaled[name], weight * plain[name])


def test_missing_masks_are_named_in_the_error():
    with pytest.raises(ValueError, match="masks are needed"):
        build_method(None)(*create_batch()[:2])


def test_small_preset_mixes_its_views_into_one_forward_pass():
    module, x = (
        build_method(make_settings("debug", "small", backbone="small").debug),
        sample_images(16, size=32),
    )
    mixed, edges = module.eval().views(x, None)["mixed"], module.mix.edges(x)
    assert_close(mixed[:6], edges[:6])
    assert_close(mixed[6:8].mean((2, 3)), torch.zeros(2, 3))
    assert not torch.isclose(mixed[6:8], x[6:8]).all()
    assert torch.equal(mixed[8:], x[8:])
    assert list(module(x, torch.arange(16) % 3)) == ["ce"]
