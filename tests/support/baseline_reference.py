"""The baselines' equations in float64, one sample or pair at a time."""

import math
from itertools import permutations, product

from tests.support.loss_reference import compute_cross_entropy, compute_mean, compute_softmax


def compute_mmd(source, target, estimator="unbiased", mean_distance=None):
    """Differentiable, for float64 tensors."""

    def apply_kernel(first, second):
        exponent = -(first - second).square().sum() / (2 * mean_distance)
        return sum((exponent / scale).exp() for scale in (1 / 8, 1 / 4, 1 / 2, 1, 2))

    def average_kernel(pairs):
        return compute_mean(apply_kernel(*pair) for pair in pairs)

    if mean_distance is None:
        pairs = permutations([*source, *target], 2)
        mean_distance = compute_mean((a - b).square().sum().item() for a, b in pairs)
    if estimator == "linear":
        return compute_mean(
            apply_kernel(source[i - 1], source[i])
            + apply_kernel(target[i - 1], target[i])
            - apply_kernel(source[i - 1], target[i])
            - apply_kernel(source[i], target[i - 1])
            for i in range(len(source))
        )
    within = sum(
        average_kernel(product(rows, rows) if estimator == "biased" else permutations(rows, 2))
        for rows in (source, target)
    )
    return within - 2 * average_kernel(product(source, target))


def compute_class_mmd(source, target, source_labels, target_labels, estimator):
    minimum = 1 if estimator == "biased" else 2
    classes = [
        (source[source_labels == label], target[target_labels == label])
        for label in source_labels.unique()
    ]
    return compute_mean(
        compute_mmd(*sets, estimator) for sets in classes if min(map(len, sets)) >= minimum
    )


def compute_osbp(logits, boundary=0.5):
    unknown = compute_softmax(logits)[-1]
    return -boundary * math.log(unknown) - (1 - boundary) * math.log(1 - unknown)


def compute_one_ring(logits, label):
    others = [logit for index, logit in enumerate(logits) if index != label]
    return compute_cross_entropy(logits, label) + compute_cross_entropy(others, -1)


def compute_supervised_contrastive(embeddings, labels):
    directions, losses = [row / row.norm() for row in embeddings], []
    for anchor, label in enumerate(labels):
        others = [index for index in range(len(labels)) if index != anchor]
        logits = [directions[anchor] @ directions[index] / 0.07 for index in others]
        positives = [i for i, index in enumerate(others) if labels[index] == label]
        losses.append(compute_mean(compute_cross_entropy(logits, i) for i in positives))
    return compute_mean(losses)
