"""The module that DEBUG trains on a frozen backbone."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..._checks import check_count, check_shape


class ResidualAdapter(nn.Module):
    r"""A small trained correction to pooled features, which starts as the identity.

    .. math:: a(f) = f + \frac{\|f\|}{\sqrt D}\, W_2\, \mathrm{gelu}(W_1 f / \|f\|)

    It commutes with a change of the features' scale, so one learning rate suits every backbone.

    Args:
        num_features: :math:`D`.
        width: the number of rows of :math:`W_1`.

    Shape:
        - Input: :math:`(B, D)`.
        - Output: the same.

    Example:
        >>> ResidualAdapter(2, 8)(torch.tensor([[3.0, 4.0]])).data
        tensor([[3., 4.]])
    """

    def __init__(self, num_features: int, width: int) -> None:
        super().__init__()
        check_count("num_features", num_features)
        check_count("width", width)
        self.num_features, self.width = num_features, width
        self.down = nn.Linear(num_features, width, bias=False)
        self.up = nn.Linear(width, num_features, bias=False)
        nn.init.normal_(self.down.weight)
        nn.init.zeros_(self.up.weight)

    def forward(self, features: Tensor) -> Tensor:
        check_shape("features", features, ("B", self.num_features))
        scale = features.norm(dim=1, keepdim=True) * self.num_features**-0.5
        correction: Tensor = self.up(F.gelu(self.down(F.normalize(features))))
        adapted: Tensor = features + scale * correction
        return adapted
