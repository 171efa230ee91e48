"""Hidden layers of the adversarial methods."""

from itertools import pairwise

from torch import nn


def build_hidden_layers(*widths: int) -> list[nn.Module]:
    """Return a linear layer, BatchNorm and ReLU from each width to the next."""
    return [
        module
        for in_features, width in pairwise(widths)
        for module in (nn.Linear(in_features, width), nn.BatchNorm1d(width), nn.ReLU())
    ]
