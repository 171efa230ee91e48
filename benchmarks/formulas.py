"""Losses, scores and metrics, beside their obvious vectorised forms."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score, roc_curve
from torch import Tensor

import ossdg_components as oc

from .timing import Bench, Row

Cases = dict[str, tuple[Callable[..., Any], Callable[..., Any], tuple[Tensor, ...]]]


def _compute_entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def _compute_ova_terms(pairs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    losses, one_hot = -pairs.log_softmax(1), F.one_hot(labels, pairs.shape[2])
    return (losses[:, 1] * one_hot).sum(1), (losses[:, 0] * (1 - one_hot)).max(1).values


def _compute_edge_ova(pairs: Tensor, edge_pairs: Tensor, labels: Tensor) -> Tensor:
    positive, negative = _compute_ova_terms(edge_pairs, labels)
    return (positive + (negative + _compute_ova_terms(pairs, labels)[1]) / 2).mean()


def _compute_kd(student: Tensor, teacher: Tensor) -> Tensor:
    return F.kl_div(student.log_softmax(1), teacher.detach().softmax(1), reduction="batchmean")


def _compute_known_aware(logits: Tensor, labels: Tensor) -> Tensor:
    unknown = _compute_entropy(logits[labels < 0]).mean() / logits.shape[1]
    return F.cross_entropy(logits, labels, ignore_index=-1) - unknown


def _compute_consistency(student: Tensor, teacher: Tensor) -> Tensor:
    squares = (student.softmax(1) - teacher.detach().softmax(1)).square().mean(1)
    return ((-_compute_entropy(student.detach())).exp() * squares).mean()


def _compute_h_score(predictions: Tensor, labels: Tensor, class_count: int) -> float:
    correct_counts = torch.bincount(labels + 1, predictions == labels, class_count + 1)
    accuracy = correct_counts / torch.bincount(labels + 1, minlength=class_count + 1)
    return float(2 / (1 / accuracy[0] + 1 / accuracy[1:].nanmean()))


def _compute_fpr95(scores: Tensor, labels: Tensor) -> float:
    false_positive_rates, true_positive_rates, _ = roc_curve(labels.cpu() >= 0, -scores.cpu())
    return float(false_positive_rates[(true_positive_rates >= 0.95).argmax()])


def _compute_oscr(logits: Tensor, scores: Tensor, labels: Tensor) -> float:
    order = scores.argsort()
    correct_counts, unknown = (
        (logits.argmax(1) == labels)[order].cumsum(0),
        (labels < 0)[order].cumsum(0),
    )
    return float(torch.trapezoid(correct_counts / (labels >= 0).sum(), unknown / unknown[-1]))


def _build_loss_cases(logits: Tensor, labels: Tensor) -> Cases:
    logits, known = logits.clone().requires_grad_(), labels.clamp_min(0)
    teacher_logits, pairs = logits.detach().flip(0), torch.stack((logits, -logits), 1).detach()
    pairs.requires_grad_()
    return {
        "OVALoss": (
            oc.OVALoss(),
            lambda *a: torch.add(*_compute_ova_terms(*a)).mean(),
            (pairs, known),
        ),
        "EdgeOVALoss": (oc.EdgeOVALoss(), _compute_edge_ova, (pairs, pairs, known)),
        "FeatureKDLoss": (oc.FeatureKDLoss(), _compute_kd, (logits, teacher_logits)),
        "KnownAwareLoss": (oc.KnownAwareLoss(), _compute_known_aware, (logits, labels)),
        "consistency": (
            oc.EntropyWeightedConsistency(),
            _compute_consistency,
            (logits, teacher_logits),
        ),
        "balance": (oc.ClassBalanceLoss(), lambda x: -x.softmax(1).mean(0).log().mean(), (logits,)),
    }


def _build_score_cases(logits: Tensor) -> Cases:
    class_count = logits.shape[1]
    return {
        "entropy": (
            oc.entropy_score,
            lambda x: _compute_entropy(x) / math.log(class_count),
            (logits,),
        ),
        "max logit": (oc.max_logit_score, lambda x: -x.max(1).values, (logits,)),
        "energy": (oc.energy_score, lambda x: -x.logsumexp(1), (logits,)),
    }


def _build_metric_cases(logits: Tensor, labels: Tensor) -> Cases:
    scores, class_count = oc.energy_score(logits), logits.shape[1]
    return {
        "open_set_metrics": (
            partial(oc.open_set_metrics, num_classes=class_count),
            partial(_compute_h_score, class_count=class_count),
            (logits.argmax(1), labels),
        ),
        "auroc": (oc.auroc, lambda s, y: roc_auc_score(y.cpu() < 0, s.cpu()), (scores, labels)),
        "fpr95": (oc.fpr95, _compute_fpr95, (scores, labels)),
        "oscr": (oc.oscr, _compute_oscr, (logits, scores, labels)),
    }


def _run_with_backward(function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> None:
    result = function(*inputs)
    if inputs[0].requires_grad:
        torch.autograd.grad(result, inputs[0])


def measure_formulas(bench: Bench) -> Iterator[Row]:
    for sample_count, class_count in bench.select_case(
        tiny=[(16, 3)], usual=[(32, 10), (4096, 1000), (1_000_000, 10)], unseen=[(50_000, 126)]
    ):
        logits = torch.randn(sample_count, class_count, device=bench.device)
        labels = torch.arange(sample_count, device=bench.device) % (class_count + 1) - 1
        groups = {
            "Losses": _build_loss_cases(logits, labels),
            "Scores": _build_score_cases(logits),
            "Metrics": _build_metric_cases(logits, labels),
        }
        for group, cases in groups.items():
            for name, (function, baseline, inputs) in cases.items():
                expected = baseline(*inputs)
                actual = getattr(result := function(*inputs), "h_score", result)
                torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
                yield from bench.compare(
                    group + ", one batch" * (sample_count <= 32),
                    f"{name}, {sample_count:,} x {class_count:,}",
                    partial(_run_with_backward, function, inputs),
                    the_obvious_form=partial(_run_with_backward, baseline, inputs),
                )
