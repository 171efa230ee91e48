"""The style layers, forward and backward."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import timm
import torch
from torch import Tensor, nn

import ossdg_components as oc
from ossdg_components.style.layout import LayoutName

from . import written_out
from .timing import Bench, Row

Shape = tuple[int, ...]
LAYER_CLASSES: dict[str, tuple[type[oc.StyleLayer], type[written_out.Layer]]] = {
    "GPSA": (oc.GlobalProbStyleAug, written_out.GPSA),
    "DSU": (oc.DSU, written_out.DSU),
    "MixStyle": (oc.MixStyle, written_out.MixStyle),
    "EFDMix": (oc.EFDMix, written_out.EFDMix),
}
_RESNET = ((64, 112, 112), (64, 56, 56), (128, 28, 28), (256, 14, 14), (512, 7, 7))
_TRAINING = [
    *((32, *shape) for shape in _RESNET),
    (8, 64, 56, 56),
    (128, 256, 14, 14),
    (8, 196, 768),
    (32, 196, 384),
    (128, 196, 192),
]
_SUBSET = [(32, 64, 56, 56), (32, 256, 14, 14), (32, 196, 384)]
_UNSEEN = [(24, 96, 72, 72), (48, 320, 18, 18), (96, 40, 40, 24), (16, 576, 1024)]
_TINY = [(2, 8, 4, 4), (4, 16, 32)]
_SIGNALS = [(32, 64, 4000), (64, 128, 500), (128, 256, 125)]
_VOLUMES = [(8, 64, 8, 56, 56), (8, 128, 4, 28, 28), (2, 32, 64, 64, 64)]


class Case(NamedTuple):
    name: str
    z: Tensor
    layout: LayoutName


def make_cases(
    shapes: Sequence[Shape], device: str, dtype: torch.dtype = torch.float32, *, is_1d: bool = False
) -> Iterator[Case]:
    """Yield maps and volumes in both memory formats. Three sizes are tokens, unless ``is_1d``."""
    for shape in shapes:
        z, name = torch.randn(shape, device=device, dtype=dtype), " x ".join(map(str, shape))
        if len(shape) == 3:
            yield Case(name, z, "NCL") if is_1d else Case(f"{name}, tokens", z, "NLC")
        else:
            layout: LayoutName = "NCHW" if len(shape) == 4 else "NCDHW"
            yield Case(name, z, layout)
            channels_last = z.movedim(1, -1).contiguous().movedim(-1, 1)
            yield Case(f"{name}, channels-last", channels_last, layout)


def build_layers(name: str, case: Case) -> tuple[nn.Module, nn.Module]:
    """Return the library's layer and its written-out baseline, both always applied."""
    layer_class, baseline_class = LAYER_CLASSES[name]
    channels = case.z.shape[case.layout.index("C")]
    baseline = baseline_class(channels, has_tokens=case.layout == "NLC")
    return layer_class(channels, p=1.0, layout=case.layout).to(case.z), baseline.to(case.z)


def make_forward_backward(layer: Callable[[Tensor], Tensor], z: Tensor) -> Callable[[], object]:
    z, grad = z.detach().requires_grad_(), torch.randn_like(z)
    return lambda: torch.autograd.grad(layer(z), z, grad)


def _count_saved_bytes(layer: nn.Module, z: Tensor) -> float:
    sizes = {}

    def record_size(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        layer(z.detach().requires_grad_())
    return sum(sizes.values())


def _compare_gpsa(bench: Bench, feature: str, case: Case) -> Iterator[Row]:
    layer, baseline = build_layers("GPSA", case)
    baselines = {
        "written out": make_forward_backward(baseline, case.z),
        "`z * 1.5`": make_forward_backward(lambda z: z * 1.5, case.z),
    }
    yield from bench.compare(feature, case.name, make_forward_backward(layer, case.z), **baselines)
    saved_bytes = _count_saved_bytes(baseline, case.z), _count_saved_bytes(layer, case.z)
    yield Row(f"{feature}, saved for backward", "written out", case.name, *saved_bytes, "B")


def _compare_with_written_out(bench: Bench, feature: str, name: str, case: Case) -> list[Row]:
    run, baseline = (make_forward_backward(layer, case.z) for layer in build_layers(name, case))
    return bench.compare(feature, case.name, run, written_out=baseline)


def measure_gpsa(bench: Bench) -> Iterator[Row]:
    for case in make_cases(
        bench.select_case(tiny=_TINY, usual=_TRAINING, unseen=_UNSEEN), bench.device
    ):
        yield from _compare_gpsa(bench, "GPSA", case)
    for case in make_cases(
        bench.select_case(tiny=[], usual=_TINY, unseen=[(3, 12, 5, 5)]), bench.device
    ):
        yield from _compare_with_written_out(bench, "GPSA, tiny inputs", "GPSA", case)


def measure_gpsa_1d_3d(bench: Bench) -> Iterator[Row]:
    signals = bench.select_case(
        tiny=[(2, 4, 8)], usual=_SIGNALS, unseen=[(24, 48, 2500), (96, 192, 300)]
    )
    for case in make_cases(signals, bench.device, is_1d=True):
        yield from _compare_gpsa(bench, "GPSA in 1-D", case)
    volumes = bench.select_case(
        tiny=[(2, 4, 2, 2, 2)], usual=_VOLUMES, unseen=[(4, 48, 24, 40, 40)]
    )
    for case in make_cases(volumes, bench.device):
        yield from _compare_gpsa(bench, "GPSA in 3-D", case)


def measure_compiled_gpsa(bench: Bench) -> Iterator[Row]:
    backend = bench.select_case(tiny="aot_eager", usual="inductor", unseen="inductor")
    shapes = bench.select_case(tiny=_TINY[1:], usual=_SUBSET, unseen=_UNSEEN[1::2])
    for case in make_cases(shapes, bench.device):
        torch.compiler.reset()
        layer, baseline = build_layers("GPSA", case)
        run, compiled_baseline = (
            make_forward_backward(torch.compile(module, backend=backend), case.z)
            for module in (layer, baseline)
        )
        baselines = {
            "written out": make_forward_backward(baseline, case.z),
            "written out, compiled": compiled_baseline,
        }
        yield from bench.compare("GPSA, compiled", case.name, run, **baselines)


def measure_other_layers(bench: Bench) -> Iterator[Row]:
    for name in ("DSU", "MixStyle", "EFDMix"):
        usual_shapes = _SUBSET[1:] if name == "EFDMix" else _SUBSET
        shapes = bench.select_case(tiny=_TINY, usual=usual_shapes, unseen=_UNSEEN[1:3])
        for case in make_cases(shapes, bench.device):
            yield from _compare_with_written_out(bench, name, name, case)


def measure_inserted_model(bench: Bench) -> Iterator[Row]:
    for name, batch_size in bench.select_case(
        tiny=[("test_resnet", 1)],
        usual=[("resnet18", 1), ("resnet18", 8), ("vit_tiny_patch16_224", 1)],
        unseen=[("convnext_atto", 2), ("efficientnet_b0", 1)],
    ):
        plain, model = (timm.create_model(name).eval().to(bench.device) for _ in range(2))
        oc.insert_style_aug(model).load_state_dict(plain.state_dict(), assign=True)
        images = torch.randn(batch_size, 3, 224, 224, device=bench.device)
        with torch.no_grad():
            rows = bench.compare(
                "An inserted model in eval",
                f"{name}, batch {batch_size}",
                partial(model, images),
                the_plain_model=partial(plain, images),
            )
        yield from rows
