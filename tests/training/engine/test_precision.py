import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ossdg_components import SmallConvNet, TimmEncoder
from ossdg_components.data.loading import iterate_on_host
from ossdg_components.training import load_run
from ossdg_components.training.engine.precision import (
    compute_pooled_features,
    require_full_precision,
)


@pytest.fixture
def linear_dtypes():
    """The weight dtypes of the linear layers that have run."""
    dtypes = set()

    def record_dtype(module, _):
        if isinstance(module, nn.Linear) and not module.weight.is_meta:
            dtypes.add(module.weight.dtype)

    with nn.modules.module.register_module_forward_pre_hook(record_dtype):
        yield dtypes


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
@torch.no_grad()
def test_bfloat16_weights_approximate_float32_and_leave_the_encoder_unchanged(name):
    encoder = TimmEncoder(timm.create_model(name, num_classes=0)).eval()
    images, state = torch.randn(1, 3, 160, 160), copy.deepcopy(encoder.state_dict())
    pooled = compute_pooled_features(encoder, images, "bf16-mixed")
    assert pooled.dtype == torch.bfloat16
    assert F.cosine_similarity(pooled.float(), encoder(images).pooled) > 0.999
    assert_close(encoder.state_dict(), state, atol=0, rtol=0)


@torch.no_grad()
def test_bfloat16_copy_follows_changes_to_the_encoder(linear_dtypes):
    encoder, images = TimmEncoder(SmallConvNet()).eval(), torch.randn(1, 3, 32, 32)
    linear_dtypes.clear()
    before = compute_pooled_features(encoder, images, "bf16-mixed")
    encoder.model.pool[2].bias.add_(5)
    assert (compute_pooled_features(encoder, images, "bf16-mixed") > before + 1).all()
    assert linear_dtypes == {torch.bfloat16}


@torch.no_grad()
def test_model_that_creates_float32_tensors_runs_under_autocast():
    class CastingNetwork(SmallConvNet):
        def forward_features(self, images):
            return super().forward_features(images.float())

    encoder, images = TimmEncoder(CastingNetwork()).eval(), torch.randn(1, 3, 32, 32)
    with torch.autocast("cpu"):
        expected = encoder(images).pooled
    assert_close(compute_pooled_features(encoder, images, "bf16-mixed"), expected)


def test_bfloat16_training_saves_float32_and_predicts_like_it(train_frozen, digits, linear_dtypes):
    run = train_frozen("run", "probe", precision="bf16-mixed")
    assert torch.bfloat16 in linear_dtypes
    ((prediction, pooled),) = run.batches(paths := sorted((digits / "faded" / "0").iterdir()))
    ((expected, _),) = load_run(run.directory, precision="32-true").batches(paths)
    assert {p.dtype for p in (*run.classifier.parameters(), pooled, prediction.logits)} == {
        torch.float32
    }
    assert_close(prediction.scores, expected.scores, atol=0.1, rtol=0)


def test_products_keep_full_precision_when_the_process_allows_less():
    inputs, weight = torch.randn(2, 64, 512)
    backend = torch.backends.mkldnn.matmul
    previous, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        with require_full_precision(inputs.device):
            results = F.linear(inputs, weight), inputs @ weight.T
    finally:
        backend.fp32_precision = previous
    for result in results:
        assert torch.equal(result, (inputs.double() @ weight.double().T).float())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_batches_reach_the_host_in_order():
    batches = ((index, [torch.full((1 << 20,), index, device="cuda")]) for index in range(5))
    results = [(key, tensor.unique().tolist()) for key, (tensor,) in iterate_on_host(batches)]
    assert results == [(index, [index]) for index in range(5)]
