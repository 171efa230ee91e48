"""Classification heads."""

from torch import Tensor, nn

from ._checks import check_count, check_shape


class MultiBinaryHead(nn.Module):
    r"""A linear layer that holds one binary classifier for each class: a one-vs-all head.

    Classifier :math:`k` decides whether the features :math:`x` belong to class :math:`k`, so all of
    them can reject an image of an unknown class. Train the head with :class:`OVALoss`. It returns
    the logits of these probabilities:

    .. math:: p^k(\cdot \mid x) = \mathrm{softmax}(W_k x + b_k)

    Args:
        in_features: the number of input features, :math:`D`.
        num_classes: the number of known classes, :math:`K`, which must be at least 2.
        bias: whether to learn :math:`b`.

    Shape:
        - Input: pooled features :math:`(B, D)`.
        - Output: logits :math:`(B, 2, K)`, where ``[:, 1, k]`` means "is class k".

    Example:
        >>> MultiBinaryHead(512, 4)(torch.randn(8, 512)).shape
        torch.Size([8, 2, 4])
    """

    def __init__(self, in_features: int, num_classes: int, *, bias: bool = True) -> None:
        super().__init__()
        check_count("in_features", in_features)
        check_count("num_classes", num_classes, 2)
        self.in_features = in_features
        self.num_classes = num_classes
        self.linear = nn.Linear(in_features, 2 * num_classes, bias=bias)

    def forward(self, pooled: Tensor) -> Tensor:
        check_shape("pooled", pooled, ("B", self.in_features))
        logits: Tensor = self.linear(pooled).unflatten(1, (2, self.num_classes))
        return logits


class BinaryUnknownNetwork(nn.Module):
    r"""KASE's small network that predicts from the class logits whether an image is unknown.

    .. math:: u = W_3\,\mathrm{relu}(W_2\,\mathrm{relu}(W_1 \ell + b_1) + b_2) + b_3

    Its widths are :math:`K`, 48, 24 and 1, and no gradient reaches the logits :math:`\ell`. Train
    it with binary cross-entropy on source images, with 1 for unknown. The unknown score is
    :math:`\mathrm{sigmoid}(u)`.

    Args:
        num_classes: the number of known classes, :math:`K`.

    Shape:
        - Input: class logits :math:`(B, K)`.
        - Output: :math:`(B)`.

    Example:
        >>> logits = torch.randn(8, 4)
        >>> predict_open_set(logits, scores=BinaryUnknownNetwork(4)(logits).sigmoid()).shape
        torch.Size([8])
    """

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        check_count("num_classes", num_classes, 2)
        self.num_classes = num_classes
        self.layers = nn.Sequential(
            nn.Linear(num_classes, 48), nn.ReLU(), nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 1)
        )

    def forward(self, logits: Tensor) -> Tensor:
        check_shape("logits", logits, ("B", self.num_classes))
        unknown_logits: Tensor = self.layers(logits.detach())
        return unknown_logits[:, 0]
