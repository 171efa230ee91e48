"""Choosing devices and precision, and starting the processes of a run."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, get_args

import torch
from torch.backends import cudnn

from ..._checks import check_choice
from ..._extras import require_extra
from ..config.settings import Precision, Settings

if TYPE_CHECKING:
    from lightning_fabric import Fabric

# The other ranks wait while the first calibrates or evaluates, which can take hours.
_COLLECTIVE_TIMEOUT = timedelta(days=2)


def resolve_device(name: torch.device | str | None) -> torch.device:
    """Return the named device or, by default, a CUDA GPU if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # a CPU-only torch asserts
        raise ValueError(f"Cannot use the device '{name}': {error!s:.200}") from None


def resolve_precision(precision: Precision, device_type: str) -> Precision:
    """Replace ``"auto"`` by bfloat16 if the hardware computes it natively, or else by float32."""
    check_choice("precision", precision, get_args(Precision))
    if precision != "auto":
        return precision
    if device_type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities() if device_type == "cpu" else {}
        has_bfloat16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bf16-mixed" if has_bfloat16 else "32-true"


def get_local_process_count(fabric: Fabric) -> int:
    return len(getattr(fabric.strategy, "parallel_devices", None) or [fabric.device])


@contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore the caller's generators of the CPU and of ``device`` afterwards."""
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng(
        [] if is_cpu else [device.index or 0], device_type="cuda" if is_cpu else device.type
    ):
        yield


@contextmanager
def use_deterministic_kernels(enabled: bool) -> Iterator[None]:
    """If ``enabled``, restrict torch to its deterministic kernels, within the block."""
    if not enabled:
        yield
        return
    previous_mode, previous_benchmark = torch.get_deterministic_debug_mode(), cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)
        cudnn.benchmark = previous_benchmark


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators of the CPU and of ``device``, and no others."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def start_fabric(settings: Settings) -> Fabric:
    """Launch the processes that ``settings``, torchrun or srun ask for."""
    with require_extra():
        from lightning_fabric import Fabric
        from lightning_fabric.strategies import DDPStrategy

    environment, device_count, node_count = _detect_launcher(settings.devices)
    world_size = device_count * node_count
    if settings.batch_size % world_size or settings.batch_size < 2 * world_size:
        raise ValueError(
            f"batch_size must give each of {world_size} processes the same number of images, "
            f"at least 2, got {settings.batch_size}"
        )
    accelerator: str = settings.accelerator
    if accelerator == "auto":
        available = [name for name in ("cuda", "mps") if getattr(torch, name).is_available()]
        accelerator = next(iter(available), "cpu")
    if not getattr(torch, accelerator).is_available():
        raise ValueError(f"accelerator is {accelerator!r}, but torch finds no such device")
    if accelerator != "cpu" and device_count > (
        found := getattr(torch, accelerator).device_count()
    ):
        raise ValueError(
            f"devices is {device_count}, but torch finds {found} {accelerator} devices"
        )
    strategy: Any = "auto"
    if world_size > 1:
        has_nccl = accelerator == "cuda" and torch.distributed.is_nccl_available()
        backend = "nccl" if has_nccl else "gloo"
        strategy = DDPStrategy(process_group_backend=backend, timeout=_COLLECTIVE_TIMEOUT)
    logger = logging.getLogger("lightning_fabric")
    previous_level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        fabric = Fabric(
            accelerator=accelerator,
            strategy=strategy,
            devices=device_count,
            num_nodes=node_count,
            precision=resolve_precision(settings.precision, accelerator),  # type: ignore[arg-type]
            plugins=environment,
        )
        fabric.launch()
    finally:
        logger.setLevel(previous_level)
    return fabric


def _detect_launcher(device_count: int) -> tuple[Any, int, int]:
    """Return Fabric's cluster environment, the processes on each node, and the node count."""
    from lightning_fabric.plugins import environments

    if environments.TorchElasticEnvironment.detect():
        counts = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
        return environments.TorchElasticEnvironment(), *counts
    # Only srun sets the step's variables. A batch script has the job's, but is a single process.
    task_count = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if task_count == 1:
        return environments.LightningEnvironment(), device_count, 1
    node_count = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    tasks_per_node, remainder = divmod(task_count, node_count)
    if remainder or device_count not in (1, tasks_per_node):
        raise ValueError(
            f"srun started {task_count} tasks on {node_count} nodes, and devices is "
            f"{device_count}. Start one task for each device, with --ntasks-per-node."
        )
    os.environ["SLURM_NTASKS_PER_NODE"] = str(tasks_per_node)  # Fabric requires it
    return environments.SLURMEnvironment(auto_requeue=False), tasks_per_node, node_count
