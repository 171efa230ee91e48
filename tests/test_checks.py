import pytest
import torch

from ossdg_components._checks import check_dense_logits, check_labels


def test_labels_are_checked_under_vmap():
    def sum_logits(logits, label):
        check_labels("labels", label[None], 1, 3)
        return logits.sum()

    compute_gradients = torch.vmap(torch.func.grad(sum_logits))
    assert compute_gradients(torch.zeros(2, 3), torch.tensor([0, 2])).eq(1).all()
    with pytest.raises(RuntimeError, match="labels must hold class indices below 3"):
        compute_gradients(torch.zeros(2, 3), torch.tensor([0, 3]))


def test_dense_logits_have_their_classes_in_dimension_1():
    check_dense_logits("logits", torch.zeros(1, 2, 1, 1))
    with pytest.raises(ValueError, match="at least 2 classes, got 1"):
        check_dense_logits("logits", torch.zeros(2, 1, 2, 2))
    with pytest.raises(ValueError, match=r"shape \(B, K\), got \(2,\)"):
        check_dense_logits("logits", torch.zeros(2))
