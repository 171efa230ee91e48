"""DDP and FSDP2 on two gloo ranks, against the same two ranks computed in one process."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from ossdg_components import (
    DSU,
    EFDMix,
    EMATeacher,
    GlobalProbStyleAug,
    MixStyle,
    insert_style_aug,
    style_aug_layers,
)
from tests.support.models import OwnModel, get_gradients, sample_images


def compute_view_loss(model, rank, view):
    torch.manual_seed(2 * view + rank)  # other data and other draws on each rank
    return model(sample_images(3 + rank, size=16)).square().sum()


def run_backward(rank, model, views):
    sum(compute_view_loss(model, rank, view) for view in range(views)).backward()


def compute_mean_gradients(model, views, broadcast=False):
    model_copies, total = [copy.deepcopy(model) for _ in range(2)], 0
    for view in range(views):
        if broadcast:
            sources, targets = (style_aug_layers(each).values() for each in model_copies)
            for source, target in zip(sources, targets, strict=True):
                target.load_state_dict(source.state_dict())
        total = total + sum(
            compute_view_loss(model_copy, rank, view)
            for rank, model_copy in enumerate(model_copies)
        )
    total.backward()
    first, second = map(get_gradients, model_copies)
    return {name: (first[name] + second[name]) / 2 for name in first}


def build_model(layer_class, norm=True):
    torch.manual_seed(0)
    model = OwnModel()
    del model.spare
    for block in model.blocks:
        block.norm = block.norm if norm else torch.nn.Identity()
    return insert_style_aug(model, ["blocks.0", "blocks.1"], layer=layer_class, p=0.7)


def shard_model(model, mesh):
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)


def check_ddp(rank, layer_class):
    # With BatchNorm, several passes need forward_sync_buffers=False, with or without style layers.
    for model, views, broadcast in (
        (build_model(layer_class), 1, True),
        (build_model(layer_class), 3, False),
        (build_model(layer_class, norm=False), 3, True),
    ):
        expected = compute_mean_gradients(model, views, broadcast)
        wrapped = DistributedDataParallel(model, forward_sync_buffers=broadcast)
        run_backward(rank, wrapped, views)
        assert_close(get_gradients(model), expected)
    expected_state = copy.deepcopy(get_model_state_dict(wrapped))
    assert expected_state.keys() == model.state_dict().keys()
    run_backward(rank, wrapped, 3)
    set_model_state_dict(wrapped, dict(expected_state))
    assert_close(model.state_dict(), expected_state)
    teacher = EMATeacher(wrapped)
    teacher.update(wrapped)
    assert_close(teacher.module.state_dict(), model.state_dict())


def check_fsdp(rank, layer_class, mesh):
    model = build_model(layer_class)
    expected, teacher = compute_mean_gradients(model, 3), EMATeacher(model, decay=0.0)
    shard_model(model, mesh)
    shard_model(teacher.module, mesh)
    run_backward(rank, model, 3)
    assert_close(
        {name: each.full_tensor() for name, each in get_gradients(model).items()}, expected
    )
    torch.optim.SGD(model.parameters(), 0.1).step()
    teacher.update(model)
    x = sample_images(size=16)
    assert_close(teacher(x), model.eval()(x))


def run_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for layer_class in (GlobalProbStyleAug, DSU, MixStyle, EFDMix):
        check_ddp(rank, layer_class)
        check_fsdp(rank, layer_class, mesh)
    dist.destroy_process_group()


def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
