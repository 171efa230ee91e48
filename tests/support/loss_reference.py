"""The losses' equations in float64, one sample at a time."""

import math


def compute_softmax(logits):
    exponentials = [math.exp(float(logit)) for logit in logits]
    return [exponential / sum(exponentials) for exponential in exponentials]


def compute_mean(values):
    values = list(values)
    return sum(values) / len(values) if values else 0.0


def compute_entropy(logits):
    return -sum(p * math.log(p) for p in compute_softmax(logits))


def compute_cross_entropy(logits, label):
    return -math.log(compute_softmax(logits)[label])


def _compute_negative_loss(logits, label):
    negative_classes = [k for k in range(logits.shape[1]) if k != label]
    return max(compute_cross_entropy(logits[:, k], 0) for k in negative_classes)


def compute_ova(logits, label):
    return compute_cross_entropy(logits[:, label], 1) + _compute_negative_loss(logits, label)


def compute_edge_ova(image_logits, edge_logits, label):
    negative_losses = [_compute_negative_loss(view, label) for view in (image_logits, edge_logits)]
    return compute_cross_entropy(edge_logits[:, label], 1) + compute_mean(negative_losses)


def compute_kl_divergence(student_logits, teacher_logits):
    pairs = zip(compute_softmax(student_logits), compute_softmax(teacher_logits), strict=True)
    return sum(q * math.log(q / p) for p, q in pairs)


def compute_known_aware(logits, labels):
    samples = list(zip(logits, labels, strict=True))
    known = compute_mean(compute_cross_entropy(row, y) for row, y in samples if y >= 0)
    return known - compute_mean(compute_entropy(row) / len(row) for row, y in samples if y == -1)


def compute_consistency_weight(student_logits, teacher_logits, weighting):
    return {
        "entropy": math.exp(-compute_entropy(student_logits)),
        "printed": math.exp(compute_entropy(student_logits) / len(student_logits)),
        "confidence": float(max(compute_softmax(teacher_logits)) >= 0.9),
    }[weighting]


def compute_consistency(student_logits, teacher_logits, weighting):
    pairs = zip(compute_softmax(student_logits), compute_softmax(teacher_logits), strict=True)
    weight = compute_consistency_weight(student_logits, teacher_logits, weighting)
    return weight * compute_mean((p - q) ** 2 for p, q in pairs)


def compute_class_balance(logits):
    columns = zip(*map(compute_softmax, logits), strict=True)
    return compute_mean(-math.log(compute_mean(column)) for column in columns)
