import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from ossdg_components import _torch_compat as compat


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_phases_are_detected(use_reentrant):
    phases = []

    def record_phase(values):
        phases.append("backward" if compat.is_in_backward() else compat.may_be_recomputed())
        return values.sin()

    values = torch.ones(1, requires_grad=True)
    record_phase(values)
    checkpoint(record_phase, values, use_reentrant=use_reentrant).backward()
    assert phases == [False, True, "backward"]


def test_functorch_transforms_are_detected():
    def scale_if_active(values):
        return values * (1 + compat.is_functorch_active())

    assert scale_if_active(torch.ones(())) == 1
    assert torch.func.grad(scale_if_active)(torch.ones(())) == 2
    assert torch.vmap(scale_if_active)(torch.ones(1)) == 2


def test_batched_tensors_are_detected_through_nested_transforms():
    def scale_if_batched(values):
        return values * (1 + compat.is_batched(values))

    assert torch.func.grad(scale_if_batched)(torch.ones(())) == 1
    assert torch.vmap(torch.func.grad(scale_if_batched))(torch.ones(1)) == 2


def test_dirichlet_samples_equal_those_of_the_public_distribution():
    concentration = torch.full((4, 2), 0.1)
    with torch.random.fork_rng(devices=[]):
        expected = torch.distributions.Dirichlet(concentration).sample()
    assert torch.equal(compat.sample_dirichlet(concentration), expected)


def test_assert_on_device_raises_its_message():
    compat.assert_on_device(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="label out of range"):
        compat.assert_on_device(torch.tensor(False), "label out of range")


def test_compiled_wrapper_is_unwrapped():
    module = nn.Linear(1, 1)
    assert compat.get_compiled_original(torch.compile(module)) is module
    assert compat.get_compiled_original(module) is None


def test_wrapper_prefixes_match_the_module_names():
    module = nn.Sequential(nn.Identity())
    assert f"{compat.COMPILE_WRAPPER_PREFIX}0" in dict(torch.compile(module).named_modules())
    assert f"{compat.CHECKPOINT_WRAPPER_PREFIX}0" in dict(
        checkpoint_wrapper(module).named_modules()
    )


def test_module_tables_are_the_live_registries():
    norm = nn.BatchNorm1d(1)
    assert list(compat.get_child_table(nn.Sequential(norm, norm)).values()) == [norm, norm]
    compat.get_parameter_table(norm)["bias"] = None
    compat.get_buffer_table(norm)["running_var"] = None
    assert norm.bias is norm.running_var is None


def test_version_counter_rises_with_in_place_changes():
    tensor = torch.zeros(1)
    assert compat.get_version_counter(tensor) < compat.get_version_counter(tensor.add_(1))
    with torch.inference_mode():
        assert compat.get_version_counter(torch.zeros(1)) == 0


def test_batch_norm_base_class_covers_batch_norms_alone():
    for norm_class in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
        assert issubclass(norm_class, compat.BatchNorm)
    assert not issubclass(nn.InstanceNorm2d, compat.BatchNorm)


def test_tree_functions_round_trip_nested_containers():
    tree = {"first": [1, (2,)], "second": 3}
    leaves, structure = compat.tree_flatten(tree)
    assert leaves == compat.tree_leaves(tree) == [1, 2, 3]
    assert compat.tree_unflatten(leaves, structure) == tree
    assert compat.tree_map(str, tree) == {"first": ["1", ("2",)], "second": "3"}
