import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from ossdg_components import EMATeacher, GlobalProbStyleAug, insert_style_aug, style_aug_disabled


def create_network(dtype=torch.float32):
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(dtype)


@torch.no_grad()
def perturb_state(student, seed):
    torch.manual_seed(seed)
    for weight in student.parameters():
        weight.add_(torch.randn_like(weight))
    student(torch.randn(4, 3, dtype=weight.dtype))


@pytest.mark.parametrize("warmup", [False, True])
def test_average_matches_its_equation(warmup):
    student = create_network(torch.float64)
    teacher, expected = EMATeacher(student, decay=0.7, warmup=warmup), student[0].weight.clone()
    for n in range(1, 7):
        perturb_state(student, n)
        teacher.update(student)
        decay = min(0.7, 1 - 1 / n) if warmup else 0.7
        expected = decay * expected + (1 - decay) * student[0].weight
        assert_close(teacher.module[0].weight, expected)


def test_bfloat16_average_accumulates_updates_below_its_resolution():
    student = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(student.weight)
    teacher = EMATeacher(student, decay=0.999)
    nn.init.constant_(student.weight, 2)
    for _ in range(1000):
        teacher.update(student)
    assert teacher.module.weight.item() == pytest.approx(1.632, abs=0.004)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_eval_sets_eval_mode_and_train_restores_the_mode(mode):
    teacher = EMATeacher(create_network(), mode=mode)
    parent = nn.ModuleList([teacher]).eval()
    assert not teacher(torch.randn(4, 3, requires_grad=True)).requires_grad
    assert not teacher.module[1].running_mean.any()
    parent.train()
    assert teacher.module[1].training == (mode == "train")
    assert not any(weight.requires_grad for weight in teacher.parameters())


@pytest.mark.parametrize("is_inserted", [False, True])
def test_train_mode_teacher_has_no_style_noise(is_inserted):
    plain = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    student, images = copy.deepcopy(plain), torch.randn(4, 3, 8, 8)
    if is_inserted:
        insert_style_aug(student, "0", p=1.0, example_input=images)
    else:
        student.insert(1, GlobalProbStyleAug(3, p=1.0))
    teacher = EMATeacher(student, mode="train", buffers="own")
    assert not torch.allclose(student(images), plain(images))
    teacher.update(student)
    with style_aug_disabled(teacher):
        teacher.eval().train()
    compiled = torch.compile(teacher, backend="eager")
    for module in (teacher, teacher.module, copy.deepcopy(teacher), compiled):
        assert_close(module(images), plain(images))


@pytest.mark.parametrize(("policy", "fraction"), [("copy", 1), ("average", 0.25), ("own", 0)])
def test_buffer_policies(policy, fraction):
    student = create_network()
    teacher = EMATeacher(student, decay=0.75, buffers=policy)
    perturb_state(student, 0)
    student[1].num_batches_tracked.fill_(2**40 + 1)
    teacher.update(student)
    assert_close(teacher.module[1].running_mean, fraction * student[1].running_mean)
    assert teacher.module[1].num_batches_tracked.item() == (2**40 + 1 if fraction else 0)


def test_tied_weights_are_averaged_once():
    student = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    student[1].weight = nn.init.zeros_(student[0].weight)
    teacher = EMATeacher(student, decay=0.5)
    nn.init.ones_(student[0].weight)
    teacher.update(student)
    assert teacher.module[1].weight.item() == 0.5


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm(wrap):
    student, x = wrap(nn.Linear(3, 3)), torch.randn(2, 3)
    teacher = EMATeacher(student, decay=0.0)
    perturb_state(student, 0)
    teacher.update(student)
    assert_close(teacher(x), student(x))


def test_compiled_student_gives_unprefixed_state_dict_keys():
    student = create_network()
    compiled = torch.compile(student, backend="eager")
    teacher = EMATeacher(compiled, decay=0.0)
    perturb_state(student, 0)
    teacher.update(compiled)
    assert_close(teacher.module.state_dict(), student.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resume_equals_a_continuous_run(dtype, tmp_path):
    student = create_network(dtype)
    continuous, resumed = (EMATeacher(student, decay=0.95, warmup=True) for _ in range(2))
    for n in range(20):
        if n == 10:
            torch.save(resumed.state_dict(), tmp_path / "teacher.pt")
            resumed = EMATeacher(create_network(dtype), decay=0.95, warmup=True)
            resumed.load_state_dict(torch.load(tmp_path / "teacher.pt"))
        perturb_state(student, n)
        continuous.update(student)
        resumed.update(student)
    assert_close(resumed.state_dict(), continuous.state_dict(), atol=0, rtol=0)


def test_another_architecture_raises_value_error():
    teacher = EMATeacher(nn.Sequential(nn.Linear(3, 3)))
    with pytest.raises(ValueError, match=r"student.0.weight must have shape \(3, 3\)"):
        teacher.update(nn.Sequential(nn.Linear(1, 3)))
    with pytest.raises(ValueError, match="differs in"):
        teacher.update(create_network())


@pytest.mark.parametrize("change", ["weight", "module", "buffer", "dtype", "student"])
def test_replacement_between_updates_is_detected(change):
    student = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    teacher = EMATeacher(student, decay=0.0)
    teacher.update(student)
    if change == "weight":
        student[0].weight = nn.Parameter(torch.ones(2, 2))
    elif change == "module":
        student[0] = nn.Linear(2, 2)
    elif change == "buffer":
        student[1].running_mean = torch.ones(2)
    elif change == "dtype":
        student[0].double()
    else:
        student = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    for _ in range(2):
        student[0].bias.data += 1
        teacher.update(student)
        assert_close(teacher.module.state_dict(), student.state_dict(), check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("buffers", ["copy", "average"])
def test_teacher_recovers_with_its_student(dtype, buffers):
    student = nn.Sequential(nn.Linear(100, 100), nn.BatchNorm1d(100)).to(dtype)
    teacher, state = EMATeacher(student, buffers=buffers), copy.deepcopy(student.state_dict())
    teacher.update(student)
    for tensor in student.state_dict().values():
        if tensor.is_floating_point():
            tensor.fill_(torch.nan)
    teacher.update(student)
    student.load_state_dict(state)
    for _ in range(2):
        teacher.update(student)
        assert_close(teacher.module.state_dict(), state)
    assert teacher.remainder.isfinite().all()


@pytest.mark.parametrize("is_cpu", [True, False])
def test_one_nan_in_a_large_weight_is_replaced_within_16_updates(is_cpu, monkeypatch):
    student = nn.Linear(100, 100).requires_grad_(False)
    teacher = EMATeacher(student, decay=0.9)
    teacher.update(student)
    monkeypatch.setattr("ossdg_components._recovery.is_readable_without_sync", lambda _: is_cpu)
    teacher.module.weight[0, 0] = torch.nan
    initial_weight = student.weight.clone()
    student.weight += 1
    for _ in range(16):
        teacher.update(student)
    assert teacher.module.weight.isfinite().all()
    assert_close(teacher.module.weight[1:], initial_weight[1:] + 1 - 0.9**16)


def test_own_statistics_recover_from_a_nan_batch():
    student = create_network()
    teacher = EMATeacher(student, buffers="own", mode="train")
    teacher(torch.full((4, 3), torch.nan))
    teacher.update(student)
    assert_close(teacher.module[1].running_var, student[1].running_var)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize("register", [nn.Buffer, nn.Parameter])
def test_infinite_mask_survives_averaging(dtype, size, register):
    student = nn.Linear(2, 2, dtype=dtype)
    student.mask = register(torch.full((size, size), -torch.inf, dtype=dtype).triu(1))
    teacher = EMATeacher(student, buffers="average")
    for _ in range(3):
        teacher.update(student)
        assert torch.equal(teacher.module.mask, student.mask)


def test_scheduled_decay_is_validated_and_saved():
    teacher, resumed = EMATeacher(create_network()).bfloat16(), EMATeacher(create_network())
    teacher.decay = 0.99937
    for invalid_decay in (1.5, -0.1, torch.nan):
        with pytest.raises(ValueError, match="decay must be between 0 and 1"):
            teacher.decay = invalid_decay
    resumed.load_state_dict(teacher.state_dict())
    assert resumed.decay == 0.99937


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_distributed_checkpoint_resumes_exactly(dtype, is_wrapped, device, tmp_path):
    def create_model():
        student = create_network(dtype)
        model = nn.ModuleDict({"student": student, "teacher": EMATeacher(student, warmup=True)})
        return torch.compile(model, backend="eager") if is_wrapped else model

    saved = create_model()
    with torch.device(device):
        resumed = create_model().to_empty(device="cpu")
    saved.teacher.decay = 0.9
    for seed in range(3):
        perturb_state(saved.student, seed)
        saved.teacher.update(saved.student)
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    state = get_model_state_dict(resumed)
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(resumed, state)
    for model in (saved, resumed):
        model.teacher.update(model.student)
    assert_close(resumed.state_dict(), saved.state_dict(), atol=0, rtol=0)


@pytest.fixture
def device_mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def create_sharded_model(device_mesh, dtype=torch.float32):
    student = create_network(dtype)
    teacher = EMATeacher(student, decay=0.5)
    for module in (student, teacher.module):
        fully_shard(module, mesh=device_mesh)
    return nn.ModuleDict({"student": student, "teacher": teacher})


def test_sharded_teacher_recovers_and_loads_a_broadcast_state_dict(device_mesh):
    saved, resumed = create_sharded_model(device_mesh), create_sharded_model(device_mesh)
    saved.teacher.decay = 0.25
    saved.teacher.module[0].weight.to_local().fill_(torch.nan)
    saved.teacher.update(saved.student)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(resumed, get_model_state_dict(saved, options=options), options=options)
    assert (resumed.teacher.decay, resumed.teacher.num_updates) == (0.25, 1)
    assert_close(resumed.teacher.module[0].weight.to_local(), saved.student[0].weight.to_local())


def test_sharded_16_bit_teacher_raises_value_error(device_mesh):
    model = create_sharded_model(device_mesh, torch.bfloat16)
    with pytest.raises(ValueError, match="sharded teacher must be float32"):
        model.teacher.update(model.student)


def test_meta_teacher_raises_for_a_real_student():
    with pytest.raises(ValueError, match="teacher is on the meta device"):
        EMATeacher(create_network()).to("meta").update(create_network())


def test_graph_capture_raises_during_warmup_alone(monkeypatch):
    student = create_network()
    teacher = EMATeacher(student, decay=0.5, warmup=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="warm-up weight 1 "):
        teacher.update(student)
    assert teacher.num_updates == 0
    teacher.num_updates = 1
    teacher.module[0].bias.fill_(torch.nan)
    teacher.update(student)
    assert_close(teacher.module.state_dict(), student.state_dict())


def test_pickled_teacher_excludes_the_student():
    student = nn.Linear(100, 100)
    teacher = EMATeacher(student)
    teacher.update(student)
    assert len(pickle.dumps(teacher)) < 1.5 * len(pickle.dumps(student))
