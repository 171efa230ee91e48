"""One training step: each of a method's optimisers in turn."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...methods import Method
from ..config.settings import Settings
from .optimizers import build_main_optimizer, compute_lr_factor

if TYPE_CHECKING:
    from lightning_fabric import Fabric


class _LossRouter(nn.Module):
    """Calls any of a method's loss functions through one ``forward``, as DDP requires."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    def forward(self, optimizer_name: str, batch: dict[str, Tensor]) -> Any:
        if not optimizer_name:
            return self.method(**batch)
        return getattr(self.method, f"forward_{optimizer_name}")(**batch)


class Stepper:
    """Owns the optimisers. The main one has the name ``""``, and follows the schedule."""

    def __init__(self, fabric: Fabric, method: Method, settings: Settings) -> None:
        self.fabric, self.method, self.settings = fabric, method, settings
        extra_optimizers = method.build_optimizers()
        for name in extra_optimizers:
            if not hasattr(method, f"forward_{name}"):
                raise ValueError(
                    f"{type(method).__name__} has the optimiser {name!r}, so it must define "
                    f"forward_{name}, which returns that optimiser's losses"
                )
        extra_groups = [g for extra in extra_optimizers.values() for g in extra.param_groups]
        excluded = {parameter for group in extra_groups for parameter in group["params"]}
        main_optimizer = build_main_optimizer(method, settings, excluded)
        self._initial_rates = [group["lr"] for group in main_optimizer.param_groups]
        self.optimizers: dict[str, Any] = {
            name: fabric.setup_optimizers(optimizer)
            for name, optimizer in {"": main_optimizer, **extra_optimizers}.items()
        }
        router: Any = _LossRouter(method)
        if fabric.world_size > 1:
            router = nn.parallel.DistributedDataParallel(
                router, find_unused_parameters=bool(extra_optimizers), forward_sync_buffers=False
            )
        self._router = torch.compile(router) if settings.compile else router

    def run_step(self, batch: dict[str, Tensor], step: int, step_count: int) -> dict[str, Tensor]:
        """Train on a prepared batch, and return the losses. It never synchronizes the device."""
        factor = compute_lr_factor(step, step_count, self.settings)
        for group, rate in zip(self.optimizers[""].param_groups, self._initial_rates, strict=True):
            group["lr"] = rate * factor
        all_losses: dict[str, Tensor] = {}
        for name, optimizer in self.optimizers.items():
            with self.fabric.autocast():
                losses = self._router(name, batch)
            if not isinstance(losses, dict) or not losses:
                raise TypeError(f"A method must return a dict of losses, got {losses!r:.80}")
            optimizer.zero_grad()
            self.fabric.backward(torch.stack(list(losses.values())).sum())
            optimizer.step()
            prefix = f"{name}/" if name else ""
            all_losses |= {prefix + key: loss.detach() for key, loss in losses.items()}
        self.method.after_step()
        return all_losses

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizers": {name: item.state_dict() for name, item in self.optimizers.items()},
            "precision": self.fabric.strategy.precision.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        self.fabric.strategy.precision.load_state_dict(state["precision"])
