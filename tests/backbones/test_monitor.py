import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ossdg_components import (
    DSU,
    StyleAugMonitor,
    StyleLayer,
    insert_style_aug,
    style_aug_disabled,
    style_aug_layers,
)
from tests.support.models import OwnModel, get_gradients, sample_images


class Scale(StyleLayer):
    def augment(self, features):
        return 1.25 * features


@pytest.mark.parametrize("is_compiled", [False, True])
def test_scalars_equal_the_counts_and_the_known_change(is_compiled):
    model, images = nn.Sequential(Scale(3, p=0.5)), torch.randn(4, 3, 5, 6)
    call = torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model
    call(images)
    with StyleAugMonitor(model) as monitor:
        applied_count = sum(not torch.equal(call(images), images) for _ in range(20))
    call(images)
    assert 0 < applied_count < 20
    assert monitor.get_scalars() == pytest.approx(
        {
            "0/call_count": 20,
            "0/applied_count": applied_count,
            "0/applied_fraction": applied_count / 20,
            "0/relative_change": 0.25,
            **{f"0/shape_{axis}": size for axis, size in zip("NCHW", images.shape, strict=True)},
        }
    )
    assert monitor.get_scalars() == {"0/call_count": 0, "0/applied_count": 0}


def test_eval_disabled_and_non_finite_calls_do_not_count():
    layer, images = Scale(3, p=1.0), sample_images(size=4)
    monitor = StyleAugMonitor(layer)
    layer(images), layer(images * torch.inf)
    with style_aug_disabled(layer):
        layer(images)
    layer.eval()(images)
    scalars = monitor.get_scalars()
    assert (scalars["call_count"], scalars["relative_change"]) == (2, pytest.approx(0.25))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_monitor_changes_no_gradient_and_skips_recomputation(use_reentrant):
    model, images = insert_style_aug(OwnModel(), p=1.0), sample_images().requires_grad_()
    unmonitored = copy.deepcopy(model)
    model.run = partial(checkpoint, use_reentrant=use_reentrant)
    with StyleAugMonitor(model) as monitor:
        for each in (model, unmonitored):
            torch.manual_seed(1)
            each(images).sum().backward()
    assert_close(get_gradients(model), get_gradients(unmonitored))
    assert monitor.get_scalars()["blocks.0/call_count"] == 1
    assert "forward" not in vars(style_aug_layers(model)["blocks.0"])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_of_a_monitored_layer_is_not_monitored(clone):
    layer, images = DSU(3, p=1.0), sample_images(size=4)
    monitor, layer_copy = StyleAugMonitor(layer), clone(layer)
    assert not torch.equal(layer_copy(images), images)
    assert layer_copy.eval()(images) is images
    assert monitor.get_scalars()["call_count"] == 0


def test_model_without_layers_raises():
    with pytest.raises(ValueError, match="OwnModel has none"):
        StyleAugMonitor(OwnModel())
