"""DEBUG on a frozen backbone: its cached views, its adapter and its runs."""

import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ossdg_components import EdgeMap, TimmEncoder, style_aug_layers
from ossdg_components.data import DEMO_KNOWN
from ossdg_components.methods import DEBUG, OpenSetClassifier, ResidualAdapter
from ossdg_components.methods.classifier import FeaturesAsInput
from ossdg_components.methods.generalization.feature_views import (
    EdgeView,
    StyledView,
    SuppressedView,
)
from ossdg_components.training import make_settings
from ossdg_components.views.saliency_masks import compute_saliency_masks
from tests.support.runs import assert_same_run

PIXEL_RANGE = -torch.ones(3, 1, 1), torch.ones(3, 1, 1)


class PooledOnly(nn.Module):
    """A backbone with a 1 x 1 feature map and no site for a style layer."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 8)

    def forward_features(self, images):
        return self.linear(images.mean((2, 3)))[..., None, None]

    def forward_head(self, features, pre_logits=True):
        return features.flatten(1)


def create_images(count=3):
    return torch.randint(256, (count, 3, 64, 64)) / 127.5 - 1


@pytest.fixture(params=["test_vit", "test_resnet", "pooled only"])
def encoder(request):
    options = {"img_size": 64} if request.param == "test_vit" else {}
    is_custom = request.param == "pooled only"
    model = PooledOnly() if is_custom else timm.create_model(request.param, **options)
    return TimmEncoder(model.eval(), example_input=create_images(1)).requires_grad_(False)


def test_a_view_depends_on_its_image_alone_and_leaves_the_encoder_unchanged(encoder):
    images = create_images()
    plain = encoder(images).pooled
    with StyledView(PIXEL_RANGE, None) as styled:
        for view in (styled, SuppressedView(), EdgeView(PIXEL_RANGE)):
            assert_close(view(encoder, images)[1:2], view(encoder, images[1:2]), atol=1e-4, rtol=0)
        first_draw = styled(encoder, images)
        assert torch.equal(encoder(images).pooled, plain)
    with StyledView(PIXEL_RANGE, None, draw=1) as styled:
        second_draw = styled(encoder, images)
    assert not torch.allclose(first_draw, plain)
    assert not torch.allclose(first_draw, second_draw)
    assert not style_aug_layers(encoder)
    assert torch.equal(encoder(images).pooled, plain)


def test_styled_view_rejects_an_invalid_site(encoder):
    with StyledView(PIXEL_RANGE, ["missing"]) as view, pytest.raises(ValueError, match="missing"):
        view(encoder, create_images())


def test_edge_view_recovers_the_normalisation():
    mean, std = torch.tensor([[0.2, 0.4, 0.6], [0.1, 0.2, 0.3]]).view(2, 3, 1, 1)
    view, images = EdgeView((-mean / std, (1 - mean) / std)), create_images()
    assert_close(view.edge_map(images), EdgeMap(mean=mean.flatten(), std=std.flatten())(images))
    assert view.fingerprint != EdgeView(PIXEL_RANGE, "canny").fingerprint


def test_patch_masks_select_what_differs_from_the_border():
    is_object = F.pad(torch.ones(1, 1, 3, 4), (1, 2, 1, 1))
    feature_map = torch.cat((is_object, 1 - is_object), 1)
    assert torch.equal(compute_saliency_masks(feature_map, (5, 7)), is_object.bool())
    assert compute_saliency_masks(feature_map[..., :2], (4, 4)).all()


def test_adapter_matches_its_formula():
    adapter, features = ResidualAdapter(5, 3).double(), torch.randn(4, 5, dtype=torch.float64)
    assert torch.equal(adapter(features), features)
    nn.init.normal_(adapter.up.weight)
    expected = [
        row
        + row.norm() / 5**0.5 * adapter.up.weight @ F.gelu(adapter.down.weight @ row / row.norm())
        for row in features
    ]
    assert_close(adapter(features), torch.stack(expected))
    assert torch.equal(adapter(0 * features), 0 * features)


def test_each_label_gets_the_views_of_its_own_class():
    class OneHotData:
        labels, pixel_range = torch.arange(1000).repeat_interleave(torch.arange(1000) % 3 + 1), None

        def sample_indices(self, count_per_class):
            return list(range(len(self.labels)))

        def iterate_source(self, indices):
            yield torch.stack((self.labels, torch.tensor(indices)), 1).float(), self.labels

    options = make_settings("debug", debug={"style": "none", "kd_weight": 0}).debug
    options = type(options)(**vars(options) | {"boundary_view": "none"})
    method = DEBUG(OpenSetClassifier(FeaturesAsInput(2), 1000), options)
    labels = torch.arange(1000).repeat(40)
    with pytest.raises(ValueError, match="call before_training"):
        method(torch.ones(2, 2), labels[:2])
    method.before_training(OneHotData())
    method.classifier.head[1] = nn.Identity()  # the normalisation
    styled = method._adapt_views(torch.ones(len(labels), 2), labels)["pooled"]
    assert torch.equal(styled[:, 0].long(), labels)
    assert len(styled[:, 1].unique()) == len(OneHotData.labels)


def test_best_trains_every_loss_with_four_more_passes_and_resumes(
    train_frozen, monkeypatch, interrupt_at_call
):
    image_counts, forward = [], TimmEncoder.forward

    def count_images(self, images):
        image_counts.append(len(images) if images.any() else 0)
        return forward(self, images)

    monkeypatch.setattr(TimmEncoder, "forward", count_images)
    settings = {"image_size": 64, "debug": {"view_count": 3}}
    unbroken = train_frozen("a", "debug", **settings)
    losses = unbroken.history["losses"][-1]
    assert all(losses[name] > 0 for name in ("ce", "kd", "ova", "edge_ce"))
    assert unbroken.classifier.head[1].up.weight.any()
    assert sum(image_counts) == len(DEMO_KNOWN) * (12 + 4 * 3)
    with interrupt_at_call(DEBUG, "after_step", 8):
        train_frozen("b", "debug", **settings)
    assert_same_run(train_frozen("b", "debug", **settings), unbroken)
    assert sum(image_counts) == len(DEMO_KNOWN) * (12 + 4 * 3)


def test_best_trains_on_classes_of_1_to_12_images(train_frozen, digits, tmp_path):
    source = shutil.copytree(digits / "paper", tmp_path / "source")
    for name, count in zip(DEMO_KNOWN, (1, 5), strict=False):
        for file in sorted((source / name).iterdir())[count:]:
            file.unlink()
    assert train_frozen("a", "debug", source).history["kept_step"] == 12


@pytest.mark.parametrize(
    ("method", "settings", "terms"),
    [
        ("domain-expansion", {}, "ce kd"),
        ("boundary-growth", {}, "ce edge_ce ova"),
        ("debug", {"masks": "none"}, "ce edge_ce kd ova"),
        ("debug", {"debug": {"boundary_view": "none"}, "score": "ova"}, "ce kd ova"),
        ("debug", {"frozen_stages": -2, "steps": 2, "batch_size": 4}, "ce edge_ce kd ova"),
        ("debug", {"frozen_stages": 0, "steps": 2, "batch_size": 4}, "ce edge_ce kd ova"),
    ],
)
def test_variants_of_best_train_their_terms(method, settings, terms, train_frozen):
    run = train_frozen("a", method, preset="best", image_size=64, **settings)
    assert sorted(run.history["losses"][-1]) == sorted([*terms.split(), "step"])
    assert run.history["losses"][-1].get("kd", 1) > 0


@pytest.mark.parametrize("frozen_stages", ["all", 0])
def test_best_trains_on_a_module_that_is_not_from_timm(frozen_stages, train_frozen):
    model = nn.Sequential(*(nn.Conv2d(width, 8, 3, 2, 1) for width in (3, 8, 8)))
    settings = {"pretrained": True, "steps": 2, "frozen_stages": frozen_stages}
    run = train_frozen("a", "debug", backbone=model, **settings)
    assert run.history["losses"][-1]["edge_ce"] > 0


def test_options_that_do_not_suit_the_backbone_are_rejected(train_frozen):
    for options in ({"style": "gpsa"}, {"boundary_view": "weak"}, {"p_invert": 0.5}):
        with pytest.raises(ValueError, match=f"debug.{next(iter(options))} .* needs images"):
            train_frozen("a", "debug", debug=options)
    with pytest.raises(ValueError, match="'seeded' needs frozen_stages 'all'"):
        train_frozen("a", "debug", frozen_stages=0, debug={"style": "seeded"})


def test_a_tuned_backbone_uses_the_masks_that_the_user_chose():
    assert make_settings("debug", frozen_stages=-2).debug.patch_masks
    assert not make_settings("debug", frozen_stages=-2, masks="saliency").debug.patch_masks
