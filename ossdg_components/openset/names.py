"""An unknown score from the class names, for the features of an image-text model."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

from .._checks import cast_like, check_labels, check_shape, disable_autocast, promote_to_float32
from .base import Score
from .features import check_source_features, normalize_features

LOGIT_SCALE = 100.0  # CLIP's inverse temperature; SigLIP2's is 113
_EXCLUDED_NOUN_FRACTION = 0.1


class NameScore(Score):
    r"""How much better an image matches other nouns than the class names (Jiang et al., ICLR 2024).

    .. math:: s = \log \sum_{j} e^{100 \cos(f, u_j)} - \log \sum_k e^{100 \cos(f, t_k)}

    :math:`t_k` embeds the name of class :math:`k`. The :math:`u_j` embed the things to reject and
    the nouns, less the tenth of the nouns that lie nearest to a name. It needs no source images,
    and a change of domain hardly moves it. :class:`TextEncoder` provides the embeddings.

    Args:
        class_embeddings: :math:`(K, D)`. Without it, load a state dict.
        noun_embeddings: :math:`(M, D)`, of a few thousand nouns.
        reject_embeddings: :math:`(R, D)`, of things that should be rejected.
        normalize: whether to scale each embedding to unit length. Pass false for those of
            :class:`TextEncoder`, and true for a model's raw output. If it is not given, the
            embeddings must have unit length.

    Shape:
        - Input: pooled features :math:`(B, D)`.
        - Output: :math:`(B)`.

    Example:
        >>> words = torch.eye(4)
        >>> NameScore(words[:2], words[2:])(words[[0, 3]]).round()
        tensor([-99.,  99.])
    """

    names: Tensor
    nouns: Tensor
    rejects: Tensor
    fitted_names: Tensor

    def __init__(
        self,
        class_embeddings: Tensor | None = None,
        noun_embeddings: Tensor | None = None,
        reject_embeddings: Tensor | None = None,
        *,
        normalize: bool | None = None,
    ) -> None:
        super().__init__()
        names = nouns = rejects = torch.empty(0)
        prepare = partial(_prepare_embeddings, normalize=normalize)
        if class_embeddings is not None:
            if noun_embeddings is None:
                raise TypeError("noun_embeddings must be given with class_embeddings, got None")
            names = prepare("class_embeddings", class_embeddings, "D")
            nouns = prepare("noun_embeddings", noun_embeddings, names.shape[1])
            order = (
                (normalize_features(nouns) @ normalize_features(names).T)
                .amax(1)
                .argsort(descending=True, stable=True)
            )
            nouns = nouns[order]
            if reject_embeddings is not None:
                rejects = prepare("reject_embeddings", reject_embeddings, names.shape[1])
        buffers = {"names": names, "nouns": nouns, "rejects": rejects, "fitted_names": names}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.clone())

    @property
    def other_nouns(self) -> Tensor:
        """The nouns without those that lie nearest to a name, which are stored first."""
        return self.nouns[int(_EXCLUDED_NOUN_FRACTION * len(self.nouns)) :]

    def fit(
        self, features: Tensor, labels: Tensor, class_names: Sequence[str] | None = None
    ) -> Self:
        """Use the names of the classes that occur in ``labels``. The features are not read."""
        self.check_fitted(self.names)
        check_labels("labels", labels.cpu(), "N", len(self.names))
        self.fitted_names = self.names[labels.unique().to(self.names.device, torch.int64)]
        return self

    def forward(self, features: Tensor) -> Tensor:
        return cast_like(self.compute_margins(features)[0], features)

    def compute_margins(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return :math:`s`, and the same margin of the things to reject alone if there are any."""
        if not self.names.numel():
            raise ValueError("NameScore needs class_embeddings and a backbone with a text encoder")
        known = compute_text_logits(features, self.fitted_names).logsumexp(1)
        other = compute_text_logits(features, self.other_nouns).logsumexp(1)
        if not self.rejects.numel():
            return other - known, None
        rejected = compute_text_logits(features, self.rejects).logsumexp(1)
        return torch.stack((other, rejected), 1).logsumexp(1) - known, rejected - known


def compute_text_logits(features: Tensor, embeddings: Tensor) -> Tensor:
    check_shape("features", features, ("B", embeddings.shape[1]))
    with disable_autocast(features):
        rows = LOGIT_SCALE * normalize_features(features)
        return rows @ embeddings.to(rows.dtype).T


def compute_noun_log_weights(class_means: Tensor, nouns: Tensor) -> Tensor:
    """Weigh each noun by the square root of its mean probability for the classes' features."""
    logits = LOGIT_SCALE * class_means @ nouns.to(class_means).T
    return (logits.log_softmax(1).logsumexp(0) / 2).log_softmax(0).to(nouns)


def compute_noun_margin(features: Tensor, nouns: Tensor, log_weights: Tensor) -> Tensor:
    """Return minus the logarithm of the expected weight of the noun that describes each image."""
    return -(compute_text_logits(features, nouns).log_softmax(1) + log_weights).logsumexp(1)


def _prepare_embeddings(
    name: str, embeddings: Tensor, num_features: int | str, normalize: bool | None
) -> Tensor:
    check_source_features(embeddings, num_features, name)
    if normalize is None and ((embeddings.float().norm(dim=1) - 1).abs() > 0.05).any():
        raise ValueError(
            f"{name} does not have unit length, so normalize must be given: False for the "
            "embeddings of TextEncoder, or True for others"
        )
    return (normalize_features if normalize else promote_to_float32)(embeddings.detach())
