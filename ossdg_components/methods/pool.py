"""A growing set of synthetic training images."""

from typing import Any

import torch
from torch import Tensor, nn


class SyntheticPool(nn.Module):
    """Stores labelled inputs that a method generates in training. Its state dict contains them.

    Fill it in :meth:`Method.before_step`, and call :meth:`mix` in ``forward``. The inputs are
    stored in float16, on the method's device.

    Shape:
        - Input: a batch :math:`(B, *)` and its labels :math:`(B)`. All batches must have the same
          trailing dimensions.
        - Output: a batch and its labels, in the same form.

    Example:
        >>> pool = SyntheticPool()
        >>> pool.add(torch.ones(3, 2), torch.tensor([1, 1, 1]))
        >>> pool.mix(torch.zeros(2, 2), torch.tensor([0, 0]), source_count=0)[1]
        tensor([1, 1])
    """

    inputs: Tensor
    labels: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("inputs", torch.empty(0, dtype=torch.float16))
        self.register_buffer("labels", torch.empty(0, dtype=torch.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, inputs: Tensor, labels: Tensor) -> None:
        """Append a batch of inputs and their labels."""
        self.inputs = torch.cat((self.inputs, inputs.detach().to(self.inputs)))
        self.labels = torch.cat((self.labels, labels.to(self.labels)))

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Return ``count`` random float32 inputs and their labels."""
        if not len(self):
            raise ValueError("Cannot sample from an empty SyntheticPool; call add first")
        indices = torch.randint(len(self), (count,), device=self.labels.device)
        return self.inputs[indices].float(), self.labels[indices]

    def mix(self, inputs: Tensor, labels: Tensor, source_count: int) -> tuple[Tensor, Tensor]:
        """Replace random samples of a batch with samples of the pool, and return the result.

        The result is distributed as a batch from the union of the pool and the ``source_count``
        training images.
        """
        if not len(self):
            return inputs, labels
        pool_inputs, pool_labels = self.sample(len(labels))
        pool_fraction = len(self) / (len(self) + source_count)
        is_replaced = torch.rand(len(labels), device=labels.device) < pool_fraction
        input_mask = is_replaced.view(-1, *[1] * (inputs.dim() - 1))
        mixed_inputs = torch.where(input_mask, pool_inputs.to(inputs.dtype), inputs)
        return mixed_inputs, torch.where(is_replaced, pool_labels, labels)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name, buffer in list(self.named_buffers()):
            if (saved := state_dict.get(prefix + name)) is not None:
                setattr(self, name, buffer.new_empty(saved.shape))
        super()._load_from_state_dict(state_dict, prefix, *args)
