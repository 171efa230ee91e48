"""The losses and heads under torch.func, FX and torch.compile."""

import pytest
import torch
from torch.testing import assert_close

import ossdg_components as oc

OPTIONS = {"weight": torch.tensor([0.5, 1.0, 2.0]), "label_smoothing": 0.1}
LABELS = torch.tensor([0, 2, -100, 1])
MIXED_LABELS = torch.tensor([0, -1, -100, 1])
PROBABILITIES = torch.tensor([[0.2, 0.8, 0], [0, 0, 0], [0, 0.5, 0], [1, 0, 0]])
# Each input is a tensor, or the shape of a random one.
CASES = {
    "ova": (oc.OVALoss(), [(4, 2, 3), LABELS]),
    "ova-options": (oc.OVALoss(**OPTIONS), [(4, 2, 3), LABELS]),
    "edge-ova": (oc.EdgeOVALoss(), [(4, 2, 3), (4, 2, 3), PROBABILITIES]),
    "known-aware": (oc.KnownAwareLoss(), [(4, 3), MIXED_LABELS]),
    "known-aware-options": (oc.KnownAwareLoss(**OPTIONS), [(4, 3), PROBABILITIES]),
    "known-aware-dense": (oc.KnownAwareLoss(), [(4, 3, 1, 1), MIXED_LABELS.view(4, 1, 1)]),
    "feature-kd": (oc.FeatureKDLoss(layout="NLC", num_prefix_tokens=1), [(4, 3, 5)] * 2),
    "consistency": (oc.EntropyWeightedConsistency(), [(4, 3, 2, 2)] * 2),
    "balance": (oc.ClassBalanceLoss(), [(4, 3, 2, 2)]),
}


@pytest.fixture(params=CASES)
def case(request):
    criterion, inputs = CASES[request.param]
    return criterion, [torch.randn(item) if isinstance(item, tuple) else item for item in inputs]


@pytest.mark.filterwarnings("error")  # vmap warns when it falls back to a loop
def test_vmap_and_grad_give_per_sample_gradients(case):
    def compute_sample_loss(*sample):
        return criterion(*(tensor[None] for tensor in sample))

    def compute_total_loss(*batch):
        return torch.vmap(compute_sample_loss)(*batch).sum()

    criterion, (logits, *others) = case
    leaf = logits.clone().requires_grad_()
    total_loss = sum(map(compute_sample_loss, leaf, *others, strict=True))
    (expected,) = torch.autograd.grad(total_loss, leaf)
    assert_close(torch.vmap(torch.func.grad(compute_sample_loss))(logits, *others), expected)
    assert_close(torch.func.grad(compute_total_loss)(logits, *others), expected)


def test_fx_graph_equals_the_module(case):
    criterion, inputs = case
    assert_close(torch.fx.symbolic_trace(criterion)(*inputs), criterion(*inputs))


def test_compiled_graph_equals_the_module(case):
    criterion, inputs = case
    torch.compiler.reset()
    compiled = torch.compile(criterion, fullgraph=True, backend="eager")
    assert_close(compiled(*inputs), criterion(*inputs))


def test_meta_inputs_need_no_values(case):
    criterion, inputs = case
    assert criterion(*(tensor.to("meta") for tensor in inputs)).is_meta


def test_fx_graph_keeps_the_checks_of_a_function():
    graph = torch.fx.symbolic_trace(lambda logits, labels: oc.ova_loss(logits, target=labels))
    with pytest.raises(ValueError, match="below 3, got 3"):
        graph(torch.zeros(1, 2, 3), torch.tensor([3]))


def test_heads_are_traceable():
    features = torch.randn(2, 3)
    for head in (oc.MultiBinaryHead(3, 2), oc.BinaryUnknownNetwork(3)):
        assert_close(torch.fx.symbolic_trace(head)(features), head(features))
