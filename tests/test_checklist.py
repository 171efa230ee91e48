"""What every public module must survive."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ossdg_components as oc
from ossdg_components._torch_compat import tree_leaves, tree_map


def maps():
    return torch.randn(4, 3, 8, 8) + torch.randn(4, 3, 1, 1)


def rows():
    return torch.randn(4, 3)


def pairs():
    return torch.randn(4, 2, 3)


def labels():
    return torch.tensor([0, 2, 1, 0])


def pixels():
    return torch.rand(1, 3, 16, 16)


CASES = {
    "GlobalProbStyleAug": (lambda: oc.GlobalProbStyleAug(3, p=1.0), [maps]),
    "DSU": (lambda: oc.DSU(3, p=1.0), [maps]),
    "MixStyle": (lambda: oc.MixStyle(3, p=1.0), [maps]),
    # Rounded beforehand, or 16 bits would change the order of close values.
    "EFDMix": (lambda: oc.EFDMix(3, p=1.0), [lambda: maps().bfloat16().float()]),
    "MultiBinaryHead": (lambda: oc.MultiBinaryHead(3, 2), [rows]),
    "BinaryUnknownNetwork": (lambda: oc.BinaryUnknownNetwork(3), [rows]),
    "EntropyScore": (oc.EntropyScore, [rows]),
    "MaxSoftmaxScore": (oc.MaxSoftmaxScore, [rows]),
    "MaxLogitScore": (oc.MaxLogitScore, [rows]),
    "EnergyScore": (oc.EnergyScore, [rows]),
    "OVAScore": (lambda: oc.OVAScore(1, 2), [rows]),
    "UnknownClassScore": (lambda: oc.UnknownClassScore(2), [rows]),
    "OpenMaxScore": (
        lambda: oc.OpenMaxScore().fit(torch.randn(60, 3), torch.arange(60) % 3),
        [rows],
    ),
    "BinaryScore": (lambda: oc.BinaryScore(3), [rows]),
    "MahalanobisScore": (lambda: oc.MahalanobisScore().fit(rows(), labels()), [rows]),
    "NameScore": (lambda: oc.NameScore(rows(), rows(), normalize=True), [rows]),
    "CombinedScore": (lambda: oc.CombinedScore(3, 3).fit(rows(), labels()), [rows]),
    "NeighbourScore": (lambda: oc.NeighbourScore(k=2).fit(rows()), [rows]),
    "PrototypeScore": (lambda: oc.PrototypeScore().fit(rows(), labels()), [rows]),
    "RidgeScore": (lambda: oc.RidgeScore(3, 3, ridge=0.3).fit(rows(), labels()), [rows]),
    "OVALoss": (oc.OVALoss, [pairs, labels]),
    "EdgeOVALoss": (oc.EdgeOVALoss, [pairs, pairs, labels]),
    "FeatureKDLoss": (oc.FeatureKDLoss, [maps, maps]),
    "KnownAwareLoss": (oc.KnownAwareLoss, [rows, lambda: labels() - 1]),
    "EntropyWeightedConsistency": (oc.EntropyWeightedConsistency, [rows, rows]),
    "ClassBalanceLoss": (oc.ClassBalanceLoss, [rows]),
    "GradientReversal": (oc.GradientReversal, [rows]),
    "MKMMDLoss": (oc.MKMMDLoss, [rows, rows]),
    "OSBPLoss": (oc.OSBPLoss, [rows]),
    "OneRingLoss": (oc.OneRingLoss, [rows, lambda: labels() % 2]),
    "StyleGenerator": (
        lambda: oc.StyleGenerator(20, mean=[0.5] * 3, std=[0.5] * 3),
        [lambda: torch.randn(2, 3, 20, 20)],
    ),
    "EMATeacher": (lambda: oc.EMATeacher(nn.Linear(3, 2)), [rows]),
    "EdgeMap": (lambda: oc.EdgeMap(mean=[0.5] * 3, std=[0.25] * 3), [maps]),
    "SmallConvNet": (lambda: oc.SmallConvNet().eval(), [pixels]),
    "TimmEncoder": (lambda: oc.TimmEncoder(oc.SmallConvNet().eval()), [pixels]),
    "HED": (oc.HED, [pixels]),
    "DexiNed": (lambda: oc.DexiNed().eval(), [pixels]),
}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=CASES)
def case(request):
    make, inputs = CASES[request.param]
    return make, [each() for each in inputs]


def run(module, inputs):
    torch.manual_seed(1)
    return tree_leaves(module(*inputs))


def cast(tree, *where):
    return tree_map(lambda t: t.to(*where) if t.is_floating_point() else t, tree)


def test_every_public_module_has_a_case():
    public = [getattr(oc, name) for name in oc.__all__]
    modules = {c.__name__ for c in public if isinstance(c, type) and issubclass(c, nn.Module)}
    assert modules - {"Score", "StyleLayer"} == CASES.keys()


def test_copies_match_the_original_output(case):
    make, inputs = case
    module, loaded = make(), make()
    run(module, inputs)
    loaded.load_state_dict(module.state_dict())
    copies = [loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    expected = run(module, inputs)
    for each in copies:
        assert_close(run(each, inputs), expected, atol=0, rtol=0)


def test_dtypes_and_autocast(case):
    make, inputs = case
    module = make()
    expected = run(copy.deepcopy(module), inputs)
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        outputs = run(copy.deepcopy(module).to(dtype), cast(inputs, dtype))
        assert {each.dtype for each in outputs} == {dtype}
        assert_close(cast(outputs, torch.float32), expected, atol=0.06, rtol=0.03)
    with torch.autocast("cpu"):
        assert_close(cast(run(module, inputs), torch.float32), expected, atol=0.06, rtol=0.03)


def test_compiles_as_one_graph(case, monkeypatch):
    make, inputs = case
    module = make()
    # Compiled code samples a float32 uniform, so do the same in eager mode to align the noise.
    rand = torch.rand
    with monkeypatch.context() as patch:
        patch.setattr(torch, "rand", lambda *size, **options: rand(*size))
        expected = run(copy.deepcopy(module), inputs)
    torch.compiler.reset()
    backend = "eager" if isinstance(module, oc.DexiNed | oc.HED) else "aot_eager"
    assert_close(run(torch.compile(module, fullgraph=True, backend=backend), inputs), expected)


def test_no_value_is_read_back_from_the_device(case, monkeypatch):
    monkeypatch.setattr(torch, "_sample_dirichlet", torch.empty_like)  # it has no meta kernel
    make, inputs = case
    outputs = run(make().to("meta"), [each.to("meta") for each in inputs])
    assert all(each.is_meta for each in outputs)


@needs_cuda
def test_cuda_matches_the_cpu_and_never_synchronizes(case):
    make, inputs = case
    module = make()
    expected = run(copy.deepcopy(module), inputs)
    module, inputs = module.cuda(), [each.cuda() for each in inputs]
    run(copy.deepcopy(module), inputs)  # the first call loads kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = run(module, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.is_cuda and each.isfinite().all() for each in outputs)
    if not isinstance(module, oc.StyleLayer):  # the two generators draw different noise
        assert_close(cast(outputs, "cpu"), expected, atol=1e-2, rtol=1e-2)
