"""A teacher that is a moving average of its student."""

from collections.abc import Iterator
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn

from ._checks import check_choice, check_fraction
from ._modules import copy_module, unwrap
from ._pairing import BufferPolicy, Pairing, TensorPairs, is_sharded
from ._recovery import NonFiniteRecovery
from .backbones.controls import style_aug_layers

Mode = Literal["eval", "train"]


class EMATeacher(nn.Module):
    r"""A copy of a model whose weights are an exponential moving average (EMA) of the model's.

    The model in training is the student, with weights :math:`\theta`, and the copy is the teacher,
    with weights :math:`\theta'`. Each call of :meth:`update` computes

    .. math:: \theta' \leftarrow d\,\theta' + (1 - d)\,\theta

    Calling the teacher runs the copy without gradients, and with its style layers disabled.
    :ref:`teacher-state` describes checkpoints, 16-bit weights and non-finite values.

    Args:
        student: the model to copy. It may be wrapped by :func:`torch.compile` or
            :class:`~torch.nn.parallel.DistributedDataParallel`. Under FSDP2, create the teacher in
            float32 before sharding, and shard ``teacher.module`` in the same way.
        decay: :math:`d`, the weight on the old value.
        buffers: how :meth:`update` treats buffers, such as BatchNorm's statistics. ``"copy"``
            copies the student's, and ``"average"`` averages those that are not integers. ``"own"``
            leaves them to the teacher's forward pass. KASE uses ``"own"`` with ``mode="train"``, so
            that the statistics are those of the teacher's inputs.
        mode: the copy's mode during training, ``"eval"`` or ``"train"``. ``eval()`` on the teacher
            or on a parent always sets eval mode, and ``train()`` restores ``mode``.
        warmup: whether to use the decay :math:`\min(d, 1 - 1/n)` at update :math:`n`. The first
            updates then compute a plain mean, and the initial weights have no influence.

    Attributes:
        module: the copy.
        num_updates: the number of calls of :meth:`update`.

    Shape:
        - Input: the same as the student's.
        - Output: the same as the student's.

    Example:
        >>> student = torch.nn.Linear(1, 1)
        >>> _ = torch.nn.init.zeros_(student.weight)
        >>> teacher = EMATeacher(student, decay=0.9)
        >>> _ = torch.nn.init.ones_(student.weight)
        >>> teacher.update(student)
        >>> teacher.module.weight.data
        tensor([[0.1000]])
    """

    def __init__(
        self,
        student: nn.Module,
        *,
        decay: float = 0.99,
        buffers: BufferPolicy = "copy",
        mode: Mode = "eval",
        warmup: bool = False,
    ) -> None:
        super().__init__()
        check_choice("buffers", buffers, get_args(BufferPolicy))
        check_choice("mode", mode, get_args(Mode))
        self.decay = decay
        self.buffer_policy: BufferPolicy = buffers
        self.mode = mode
        self.warmup = warmup
        self.module = copy_module(unwrap(student)).requires_grad_(False)
        self._disable_style_layers()
        self.module.zero_grad()
        # Not buffers: decay and num_updates stay on the host, and the remainder is never cast.
        self.num_updates = 0
        self._remainder = torch.zeros(0, dtype=torch.float32, device="cpu")
        self._pairing = Pairing()
        self._recovery = NonFiniteRecovery()
        self.train()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._disable_style_layers()  # a copied layer is always enabled

    def _disable_style_layers(self) -> None:
        for layer in style_aug_layers(self.module).values():
            layer.enabled = False

    @property
    def decay(self) -> float:
        """The weight :math:`d` on the old value. You can assign it between updates."""
        return self._decay

    @decay.setter
    def decay(self, value: float) -> None:
        check_fraction("decay", value)
        self._decay = float(value)

    @property
    def remainder(self) -> Tensor:
        """The float32 averages minus the 16-bit weights, as one vector."""
        groups = Pairing().get_tensor_pairs(self.module, self.module, self.buffer_policy)
        return self._resize_remainder(groups.half_precision.teacher_tensors)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.module.train(mode and self.mode == "train")
        return self

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @torch.no_grad()
    def update(self, student: nn.Module) -> None:
        """Move the average towards the student. Call it after each optimiser step.

        Raises:
            ValueError: the student's structure or shapes differ from the teacher's.
            RuntimeError: a CUDA graph is being captured during the warm-up.
        """
        groups = self._pairing.get_tensor_pairs(self.module, student, self.buffer_policy)
        weight = max(1 - self.decay, 1 / (self.num_updates + 1) if self.warmup else 0)
        is_capturing = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
        if is_capturing and weight != 1 - self.decay:
            raise RuntimeError(
                f"a CUDA graph would replay the warm-up weight {weight:.3g} at every update; "
                "call update() outside the graph, or pass warmup=False"
            )
        if groups.half_precision.teacher_tensors:
            self._average_half_precision(groups.half_precision, weight)
        if groups.full_precision.teacher_tensors:
            torch.foreach.lerp_(*groups.full_precision, weight)
        if groups.copied.teacher_tensors:
            torch.foreach.copy_(*groups.copied)
        self.num_updates += 1
        self._recovery.recover_values(groups, self.num_updates, is_capturing=is_capturing)

    def _average_half_precision(self, pairs: TensorPairs, weight: float) -> None:
        """Average in float32, and store the error of rounding to 16 bits for the next update."""
        if any(map(is_sharded, pairs.teacher_tensors)):
            raise ValueError(
                "a sharded teacher must be float32, got 16-bit weights; call teacher.float() "
                "before sharding"
            )
        remainder = self._resize_remainder(pairs.teacher_tensors)
        chunks = remainder.split([tensor.numel() for tensor in pairs.teacher_tensors])
        for tensor, source, chunk in zip(*pairs, chunks, strict=True):
            average = chunk.view(tensor.shape).add_(tensor).lerp_(source.float(), weight)
            average.sub_(tensor.copy_(average))
        remainder.nan_to_num_(0.0, 0.0, 0.0)

    def _resize_remainder(self, half_tensors: list[Tensor]) -> Tensor:
        """Match the remainder to the tensors' size and device, which a cast or a move changes."""
        size = sum(tensor.numel() for tensor in half_tensors)
        device = next(iter(half_tensors or self.parameters()), self._remainder).device
        with torch.inference_mode(False):  # later updates write to it
            if self._remainder.numel() != size or self._remainder.is_meta:
                self._remainder = torch.zeros(size, dtype=torch.float32, device=device)
            self._remainder = self._remainder.to(device)
        return self._remainder

    def _get_own_state(self) -> dict[str, Tensor]:
        return {
            "num_updates": torch.tensor(self.num_updates, device="cpu"),
            "remainder": self.remainder,
            "decay": torch.tensor(self.decay, dtype=torch.float64, device="cpu"),
        }

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        # Under a DDP or compile wrapper, set_model_state_dict loads only the keys listed here.
        if not recurse:
            for name, value in self._get_own_state().items():
                yield f"{prefix}.{name}" if prefix else name, value

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._get_own_state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *args: Any,
    ) -> None:
        # "decay" is optional: state dicts of 0.1.0 have none.
        required_keys = f"{prefix}num_updates", f"{prefix}remainder"
        missing_keys += [key for key in required_keys if key not in state_dict]
        self.decay = float(state_dict.pop(f"{prefix}decay", self.decay))
        self.num_updates = int(state_dict.pop(f"{prefix}num_updates", self.num_updates))
        if (remainder := state_dict.pop(f"{prefix}remainder", None)) is not None:
            self._remainder = remainder.to(torch.float32, copy=True)
        self._recovery = NonFiniteRecovery()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *args
        )

    def extra_repr(self) -> str:
        return (
            f"decay={self.decay}, buffers={self.buffer_policy!r}, mode={self.mode!r}, "
            f"warmup={self.warmup}"
        )
