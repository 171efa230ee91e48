"""Slow, obvious float64 versions of the scores."""

import torch


def cosine(a, b):
    return float(a.double() @ b.double() / a.double().norm() / b.double().norm())


def ridge_scores(source, labels, features, ridge):
    """Weighted least squares on rows stacked with the penalty, with a free intercept."""
    x, f = (each.double() / each.double().norm(dim=1, keepdim=True) for each in (source, features))
    classes, width = int(labels.max()) + 1, x.shape[1]
    shares = torch.tensor([1 / classes / labels.tolist().count(y) for y in labels]).double()
    centre = sum(share * row for share, row in zip(shares, x, strict=True))
    trace = sum(share * (row - centre).square().sum() for share, row in zip(shares, x, strict=True))
    rows = torch.cat((x, torch.ones(len(x), 1)), 1) * shares[:, None].sqrt()
    rows = torch.cat((rows, (ridge * trace).sqrt() * torch.eye(width, width + 1)))
    expected = torch.cat(
        (torch.eye(classes)[labels] * shares[:, None].sqrt(), torch.zeros(width, classes))
    )
    solution = torch.linalg.lstsq(rows, expected).solution
    return [float(1 - max(row @ solution[:-1] + solution[-1])) / (1 - 1 / classes) for row in f]
