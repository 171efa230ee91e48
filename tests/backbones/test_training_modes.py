"""Inserted layers give the right numbers in each way of training."""

import copy
from functools import partial

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models.feature_extraction import create_feature_extractor

from ossdg_components import (
    DSU,
    EFDMix,
    EMATeacher,
    GlobalProbStyleAug,
    MixStyle,
    insert_style_aug,
    style_aug_disabled,
    style_aug_layers,
)
from ossdg_components._torch_compat import tree_leaves
from tests.support.models import (
    TINY_MODELS,
    OwnModel,
    build_tiny_model,
    get_gradients,
    sample_images,
)

for_each_layer_class = pytest.mark.parametrize(
    "layer_class", [GlobalProbStyleAug, DSU, MixStyle, EFDMix]
)
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


def build_styled_model(layer_class=GlobalProbStyleAug, p=1.0):
    return insert_style_aug(OwnModel(), ["blocks.0", "blocks.1"], layer=layer_class, p=p)


def get_style_state(model):
    return {name: layer.state_dict() for name, layer in style_aug_layers(model).items()}


def train_on_one_view(model, x, call=None):
    torch.manual_seed(1)
    output = (model if call is None else call)(x)
    output.float().square().sum().backward()
    return output.float(), get_gradients(model), get_style_state(model)


def train_on_three_views(model, x, call=None):
    """As in DEBUG, the last view is disabled, and backward runs after the context."""
    call, x = model if call is None else call, x.clone().requires_grad_()
    torch.manual_seed(1)
    for _ in range(2):
        outputs = [call(x), call(2 * x + 1)]
        with style_aug_disabled(model):
            outputs.append(call(-x))
        torch.cat(outputs).square().sum().backward()
    return x.grad, get_gradients(model), get_style_state(model)


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


@pytest.fixture
def run_with_float32_draw(monkeypatch):
    """Compiled layers draw a float32 uniform sample. Draw the same in eager mode."""
    rand = torch.rand

    def eager(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "rand", lambda *size, **options: rand(*size))
            return function(*arguments)

    return eager


@for_each_layer_class
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(layer_class, device, dtype):
    model, x = build_styled_model(layer_class).to(device), sample_images().to(device)
    expected = train_on_one_view(copy.deepcopy(model), x)
    actual = train_on_one_view(model, x, torch.autocast(device, dtype)(lambda x: model(x)))
    assert_close(actual, expected, atol=0.04, rtol=0.05)


@for_each_layer_class
def test_channels_last(layer_class):
    model, x = build_styled_model(layer_class), sample_images()
    expected = train_on_one_view(copy.deepcopy(model), x)
    formats = []
    model.blocks[1].register_forward_pre_hook(lambda _, inputs: formats.append(inputs[0].stride(1)))
    model.to(memory_format=torch.channels_last)
    assert_close(
        train_on_one_view(model, x.to(memory_format=torch.channels_last)),
        expected,
        atol=1e-4,
        rtol=1e-3,
    )
    assert formats == [1]


@for_each_layer_class
def test_fullgraph_compile_after_a_plain_model(layer_class, run_with_float32_draw):
    x, options = sample_images(), {"fullgraph": True, "backend": "aot_eager"}
    torch.compile(OwnModel(), **options)(x.clone().requires_grad_())
    model = build_styled_model(layer_class)
    expected = run_with_float32_draw(train_on_one_view, copy.deepcopy(model), x)
    compiled = torch.compile(model, **options)
    assert_close(train_on_one_view(model, x, compiled), expected, atol=1e-4, rtol=1e-3)
    with style_aug_disabled(model):
        assert_close(compiled(x), model(x))


def test_inductor_with_two_views(run_with_float32_draw):
    def train_on_two_views(model, call):
        torch.manual_seed(3)
        for _ in range(6):
            (call(x) * call(2 * x + 1)).sum().backward()
        return get_gradients(model), get_style_state(model)

    model, x = insert_style_aug(OwnModel(), p=1.0), sample_images(size=8)
    expected = run_with_float32_draw(
        train_on_two_views, model_copy := copy.deepcopy(model), model_copy
    )
    compiled = torch.compile(model, fullgraph=True, options={"fallback_random": True})
    assert_close(train_on_two_views(model, compiled), expected, atol=1e-4, rtol=1e-3)


def test_compiled_layer_is_applied_with_probability_p_and_updates_only_then():
    layer, applied = GlobalProbStyleAug(3, p=0.3), []
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for _ in range(200):
        x, before = sample_images(size=2), layer.running_variances.clone()
        applied.append(not torch.equal(compiled(x), x))
        assert torch.equal(layer.running_variances, before) != applied[-1]
    assert 40 < sum(applied) < 80


@for_each_layer_class
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_three_views(layer_class, device, reentrant):
    model, x = (
        build_styled_model(layer_class, p=0.7).to(device, torch.float64),
        sample_images().to(device).double(),
    )
    expected = train_on_three_views(copy.deepcopy(model), x)
    model.run = partial(checkpoint, use_reentrant=reentrant)
    assert_close(train_on_three_views(model, x), expected)


@pytest.mark.parametrize("family", TINY_MODELS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_timm_gradient_checkpointing(family, reentrant, monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_REENTRANT_CKPT", reentrant)
    model, x = insert_style_aug(build_tiny_model(family), p=1.0).double(), sample_images().double()
    expected = train_on_three_views(copy.deepcopy(model), x)
    model.set_grad_checkpointing()
    assert_close(train_on_three_views(model, x), expected)


def test_checkpointing_without_preserve_rng_state_raises():
    model = build_styled_model()
    model.run = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    with pytest.raises(RuntimeError, match="preserve_rng_state=True"):
        train_on_one_view(model, sample_images())


@pytest.mark.parametrize("reentrant", [False, True])
def test_compile_around_checkpointing_is_exact_or_raises(reentrant):
    model, x = build_styled_model().double(), sample_images().double()
    expected = train_on_three_views(copy.deepcopy(model), x)
    model.run = lambda block, x: checkpoint(block, x, use_reentrant=reentrant)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    torch.compiler.reset()
    assert_close(
        train_on_three_views(model, x, torch.compile(model, backend="aot_eager")), expected
    )


def test_checkpointing_around_compiled_blocks_raises():
    model = build_styled_model()
    model.run = lambda block, x: checkpoint(
        torch.compile(block, backend="aot_eager"), x, use_reentrant=False
    )
    with pytest.raises(RuntimeError, match="Compile the whole model"):
        train_on_one_view(model, sample_images())


@pytest.mark.parametrize("family", ["resnet", "efficientnet"])
@pytest.mark.parametrize(
    "convert", [nn.SyncBatchNorm.convert_sync_batchnorm, timm.layers.convert_sync_batchnorm]
)
def test_conversion_to_sync_batch_norm_keeps_every_layer(family, convert):
    model, x = build_tiny_model(family), sample_images()
    if family == "efficientnet" and convert is not timm.layers.convert_sync_batchnorm:
        pytest.skip("torch's converter drops the activations inside timm's norms")
    insert_style_aug(model, range(4), p=1.0)
    expected = train_on_one_view(copy.deepcopy(model), x)
    assert_close(train_on_one_view(convert(model).train(), x), expected)


@for_each_layer_class
@pytest.mark.parametrize("teacher_class", [EMATeacher, timm.utils.ModelEmaV3])
def test_teacher_uses_its_own_weights_with_style_layers_disabled(layer_class, teacher_class):
    model, x = build_styled_model(layer_class), sample_images()
    teacher = teacher_class(model, decay=0.0)
    train_on_one_view(model, x)
    torch.optim.SGD(model.parameters(), 0.1).step()
    previous_output = teacher.module(x)
    teacher.update(model)
    assert not torch.allclose(previous_output, model.eval()(x))
    assert_close(teacher.module(x), model(x))
    assert_close(get_style_state(teacher.module), get_style_state(model))


@for_each_layer_class
@pytest.mark.filterwarnings("ignore")
def test_lightning_trainer_equals_a_plain_loop(layer_class):
    import pytorch_lightning as lightning

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            torch.manual_seed(index)
            return self.model(batch).square().sum()

        def validation_step(self, batch, index):
            assert torch.equal(self.model(batch), self.model(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    task, batches = Task(build_styled_model(layer_class)), [sample_images() for _ in range(3)]
    plain = copy.deepcopy(task)
    optimizer = plain.configure_optimizers()
    for index, batch in enumerate(2 * batches):
        optimizer.zero_grad()
        plain.training_step(batch, index % 3).backward()
        optimizer.step()
    data = torch.utils.data.DataLoader(batches, batch_size=None)
    lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True).fit(task, data, data)
    assert_close(task.state_dict(), plain.state_dict())


@for_each_layer_class
@pytest.mark.parametrize("strict", [False, True])
def test_eval_export_has_the_operations_of_the_unmodified_model(layer_class, strict, tmp_path):
    def list_operations(model):
        program = torch.export.export(model.eval(), (x,), strict=strict)
        assert "style_aug" not in str(program)
        torch.export.save(program, tmp_path / "model.pt2")
        assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))
        return [node.target for node in program.graph.nodes if node.op == "call_function"]

    plain, x = OwnModel(), sample_images()
    assert list_operations(
        insert_style_aug(copy.deepcopy(plain), layer=layer_class)
    ) == list_operations(plain)


@pytest.mark.filterwarnings("ignore")
def test_onnx_graph_excludes_style_layers():
    plain, x = OwnModel().eval(), sample_images()
    programs = [
        torch.onnx.export(each, (x,), verbose=False)
        for each in (plain, insert_style_aug(copy.deepcopy(plain)))
    ]
    before, after = (each.model_proto.graph for each in programs)
    assert [node.op_type for node in after.node] == [node.op_type for node in before.node]
    assert [each.name for each in after.initializer] == [each.name for each in before.initializer]
    assert_close(programs[1](x)[0], plain(x))


@pytest.mark.parametrize("is_traced_in_training", [False, True])
@pytest.mark.parametrize(
    "trace",
    [torch.fx.symbolic_trace, lambda model: create_feature_extractor(model, {"fc": "logits"})],
)
def test_fx_graph_runs_the_layers_in_training_alone(trace, is_traced_in_training):
    model = insert_style_aug(build_tiny_model("resnet"), ["maxpool", "layer2"], p=1.0)
    graph, x = trace(copy.deepcopy(model).train(is_traced_in_training)), sample_images()
    for is_training in (True, False):
        torch.manual_seed(1)
        expected = model.train(is_training)(x)
        torch.manual_seed(1)
        assert_close(tree_leaves(graph.train(is_training)(x)), [expected])


@for_each_layer_class
def test_functional_gradients_equal_autograds(layer_class):
    def compute_loss(parameters, buffers):
        return torch.func.functional_call(model, (parameters, buffers), (x,)).square().sum()

    model = insert_style_aug(build_tiny_model("convnext"), layer=layer_class, p=1.0).double()
    x = sample_images().double()
    train_on_one_view(model, x)
    model.zero_grad()
    buffers = {name: each.clone() for name, each in model.named_buffers()}
    _, expected, _ = train_on_one_view(copy.deepcopy(model), x)
    torch.manual_seed(1)
    actual = torch.func.grad(compute_loss)(dict(model.named_parameters()), buffers)
    assert_close(actual, expected, atol=1e-5, rtol=1e-5)
