"""The one training loop. It knows no method by name."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._progress import create_progress_bar
from ...backbones.attachment import get_plain_state_dict
from ...data.order import derive_seed
from ...methods import Method
from ..config.settings import Settings
from .devices import seed_generators
from .inputs import Batch, Inputs
from .norms import PretrainedStatistics
from .stepper import Stepper

if TYPE_CHECKING:
    from lightning_fabric import Fabric

_LOG_INTERVAL = 10
_SELECTION_METRICS: dict[str, Callable[[dict[str, float]], float]] = {
    "accuracy": lambda validation: validation["accuracy"],
    "loss": lambda validation: -validation["loss"],
    "last": lambda validation: validation["step"],
}


@dataclass
class History:
    """What a run has done so far."""

    step: int = 0
    losses: list[dict[str, float]] = field(default_factory=list)
    validations: list[dict[str, float]] = field(default_factory=list)
    kept_step: int = 0


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a contiguous CPU copy of the state, without that of inserted style layers."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in get_plain_state_dict(module).items()
    }


class Loop:
    """Trains a method. Each step's data and randomness follow from the seed and its number."""

    def __init__(
        self,
        fabric: Fabric,
        method: Method,
        inputs: Inputs,
        settings: Settings,
        loggers: Sequence[Any] = (),
    ) -> None:
        self.fabric, self.method, self.inputs = fabric, method, inputs
        self.settings, self.loggers = settings, loggers
        self.history = History()
        self._kept_weights: dict[str, Tensor] = {}
        if not self._overrides("forward"):
            inputs.step_count = 0
        self._seed(0)
        method.train().before_training(inputs)
        method.to(fabric.device)
        self._statistics = PretrainedStatistics(method.predictor, settings.pretrained_norm_share)
        self.stepper = Stepper(fabric, method, settings) if inputs.step_count else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "method": self.method.state_dict(),
            "stepper": self.stepper and self.stepper.state_dict(),
            "history": vars(self.history),
            "kept_weights": self._kept_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.method.load_state_dict(state["method"])
        if self.stepper:
            self.stepper.load_state_dict(state["stepper"])
        self.history, self._kept_weights = History(**state["history"]), state["kept_weights"]
        self.inputs.step = self.history.step

    def fit(self, save_checkpoint: Callable[[], None] = lambda: None) -> None:
        """Take the remaining steps, and leave the kept weights in the method's predictor."""
        history, step_count, count = self.history, self.inputs.step_count, self.settings.validations
        validation_steps = {math.ceil(step_count * (index + 1) / count) for index in range(count)}
        pending_losses: list[dict[str, Tensor]] = []
        with create_progress_bar(
            "training",
            step_count,
            enabled=self.fabric.is_global_zero,
            initial=history.step,
            unit="step",
        ) as progress_bar:
            for batch in self.inputs.iterate_batches(range(history.step, step_count)):
                pending_losses.append(self.run_step(batch))
                if history.step in validation_steps or history.step % _LOG_INTERVAL == 0:
                    progress_bar.set_postfix(self._record_losses(pending_losses), refresh=False)
                    pending_losses.clear()
                if history.step in validation_steps:
                    self._select_weights()
                    save_checkpoint()
                progress_bar.update()
        self.method.eval().predictor.load_state_dict(self._kept_weights, strict=False)
        if self._overrides("after_training") or not step_count:
            self._seed(2)
            self.method.after_training(self.inputs)
            history.kept_step = history.step
            self._validate()
        self.method.eval()

    def run_step(self, batch: Batch) -> dict[str, Tensor]:
        """Take one step on a batch as it was loaded. It never synchronizes the device."""
        assert self.stepper is not None
        step, step_count = self.history.step, self.inputs.step_count
        self.method.progress.fill_(step / step_count)
        if self._overrides("before_step"):
            self._seed(3, step)  # the same on every rank, so that their state stays equal
            self.method.before_step(self.inputs)
        self._seed(1, step, self.fabric.global_rank)
        losses = self.stepper.run_step(self.inputs.prepare_batch(batch), step, step_count)
        self.inputs.step = self.history.step = step + 1
        return losses

    def _overrides(self, name: str) -> bool:
        return getattr(type(self.method), name) is not getattr(Method, name)

    def _seed(self, *numbers: int) -> None:
        seed_generators(derive_seed(self.settings.seed, *numbers), self.fabric.device)

    def _record_losses(self, pending_losses: list[dict[str, Tensor]]) -> dict[str, float]:
        names = dict.fromkeys(name for losses in pending_losses for name in losses)
        rank_means = [
            torch.stack([losses[name] for losses in pending_losses if name in losses])
            .float()
            .mean()
            for name in names
        ]
        totals = self._sum_across_ranks(torch.stack(rank_means) / self.fabric.world_size)
        means = dict(zip(names, totals, strict=True))
        self._check_finite([f"The loss {k!r}" for k, v in means.items() if not math.isfinite(v)])
        self.history.losses.append({**means, "step": self.history.step})
        self._log("loss", means)
        return means

    def _log(self, group: str, values: dict[str, float]) -> None:
        for logger in self.loggers:
            logger.log_metrics({f"{group}/{k}": v for k, v in values.items()}, self.history.step)

    def _check_finite(self, non_finite_names: list[str]) -> None:
        if non_finite_names:
            raise FloatingPointError(
                f"{non_finite_names[0]} became NaN or infinite by step {self.history.step}, so "
                "training stopped and nothing more was saved. Try a lower lr, or the precision "
                "'32-true'."
            )

    def _sum_across_ranks(self, values: Tensor) -> list[float]:
        totals: Any = self.fabric.all_reduce(values, reduce_op="sum")
        return list(totals.tolist())

    def _select_weights(self) -> None:
        if self.fabric.world_size > 1:  # every rank must validate the model that rank 0 saves
            for buffer in self.method.buffers():
                torch.distributed.broadcast(buffer, 0)
        with self._statistics.mix_into_model():
            weights = copy_weights(self.method.predictor)
            self._check_finite([name for name, t in weights.items() if not t.isfinite().all()])
            self._validate()
        self.method.train()
        metric, history = _SELECTION_METRICS[self.settings.keep], self.history
        if max(reversed(history.validations), key=metric)["step"] == history.step:
            history.kept_step, self._kept_weights = history.step, weights

    @torch.no_grad()
    def _validate(self) -> None:
        predictor, validation = self.method.predictor.eval(), self.inputs.validation
        batches = [torch.empty(0, predictor.num_classes)]
        for inputs in self.inputs.iterate_inputs(validation):
            with self.fabric.autocast():
                batches.append(predictor.compute_outputs(inputs)[:, : predictor.num_classes].cpu())
        logits, labels = torch.cat(batches), validation.labels
        sums = (logits.argmax(1) == labels).sum(), F.cross_entropy(logits, labels, reduction="sum")
        correct_count, loss_sum, count = self._sum_across_ranks(torch.tensor([*sums, len(labels)]))
        self._check_finite([] if math.isfinite(loss_sum) else ["The validation loss"])
        metrics = {"accuracy": correct_count / count, "loss": loss_sum / count}
        self.history.validations.append({"step": self.history.step, **metrics})
        self._log("validation", metrics)
