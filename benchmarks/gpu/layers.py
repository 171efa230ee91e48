"""Time the style layers on one GPU in bfloat16, with and without the fused kernels.

It needs no download and no data. A ratio is the baseline's time over the layer's.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median
from time import perf_counter

import timm
import torch
from torch import Tensor, nn

import ossdg_components as oc

from ..style import Shape, build_layers, make_cases, make_forward_backward

_LARGE_SHAPES = [(128, 256, 56, 56), (128, 512, 28, 28), (128, 1024, 14, 14), (128, 197, 768)]
_SMALL_SHAPES = [(32, 64, 56, 56), (32, 128, 28, 28), (32, 256, 14, 14)]
# The row's name, the layer, the shapes, and each baseline's goal.
_LAYER_ROWS: list[tuple[str, str, Sequence[Shape], dict[str, float]]] = [
    (
        "GPSA, ResNet-50 and ViT-B, batch 128",
        "GPSA",
        _LARGE_SHAPES,
        {"written out": 4, "`z * 1.5`": 0.4},
    ),
    ("GPSA, ResNet-18, batch 32", "GPSA", _SMALL_SHAPES, {"written out": 2}),
    ("DSU, batch 128", "DSU", _LARGE_SHAPES[1::2], {"written out": 1}),
    ("MixStyle, batch 128", "MixStyle", _LARGE_SHAPES[1::2], {"written out": 1}),
]
_STEP_GOAL = 1 / 1.03
Call = Callable[[], object]


@dataclass(frozen=True)
class Result:
    """One case against one baseline. Times are seconds per call."""

    feature: str
    baseline: str
    goal: float
    case: str
    baseline_time: float
    plain_time: float
    fused_time: float


def measure_burst_times(
    calls: Mapping[str, Call], device: str, burst_size: int, round_count: int
) -> dict[str, float]:
    """Return each call's median time over alternating bursts, after one burst of warm-up.

    The call named "fused" runs with the fused kernels, and the others without them.
    """
    synchronize = torch.get_device_module(device).synchronize
    times: dict[str, list[float]] = {name: [] for name in calls}
    for round_index in range(round_count + 1):
        for name, call in calls.items():
            torch.manual_seed(round_index)  # both paths apply the same layers
            previous = oc.set_fused_kernels(name == "fused")
            synchronize()
            start = perf_counter()
            for _ in range(burst_size):
                call()
            synchronize()
            times[name].append((perf_counter() - start) / burst_size)
            oc.set_fused_kernels(previous)
    return {name: median(values[1:]) for name, values in times.items()}


def measure_layers(device: str, is_rehearsal: bool) -> Iterator[Result]:
    """Time forward and backward of single layers."""
    burst_size, round_count = (1, 1) if is_rehearsal else (30, 7)
    for feature, name, shapes, goals in _LAYER_ROWS:
        for case in make_cases(
            [(2, 8, 4, 4), (2, 5, 8)] if is_rehearsal else shapes, device, torch.bfloat16
        ):
            layer, written_out = build_layers(name, case)
            functions: dict[str, Callable[[Tensor], Tensor]] = {
                "written out": written_out,
                "`z * 1.5`": lambda z: z * 1.5,
                "plain": layer,
                "fused": layer,
            }
            keys = *goals, "plain", "fused"
            calls = {key: make_forward_backward(functions[key], case.z) for key in keys}
            times = measure_burst_times(calls, device, burst_size, round_count)
            for baseline, goal in goals.items():
                durations = times[baseline], times["plain"], times["fused"]
                yield Result(feature, baseline, goal, case.name, *durations)


def _run_step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor) -> None:
    optimizer.zero_grad()
    with torch.autocast(images.device.type, torch.bfloat16):
        labels = images.new_zeros(len(images), dtype=torch.long)
        loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()


def measure_steps(device: str, is_rehearsal: bool) -> Iterator[Result]:
    """Time training steps of models with the default insertion, and of the same without it."""
    names = ["test_resnet"] if is_rehearsal else ["resnet50", "vit_base_patch16_224"]
    batch_size, side, burst_size, round_count = (2, 32, 1, 1) if is_rehearsal else (128, 224, 10, 5)
    images = torch.randn(batch_size, 3, side, side, device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    for name in names:
        steps = []
        for model in (timm.create_model(name), oc.insert_style_aug(timm.create_model(name))):
            model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9)
            steps.append(partial(_run_step, model, optimizer, images))
        calls = {"baseline": steps[0], "plain": steps[1], "fused": steps[1]}
        times = measure_burst_times(calls, device, burst_size, round_count)
        feature = f"A training step of `{name}` with default insertion"
        yield Result(feature, "the plain model", _STEP_GOAL, f"batch {batch_size}", *times.values())


def format_case(result: Result) -> str:
    return (
        f"{result.feature}; {result.case}: {result.baseline} {1e3 * result.baseline_time:.3f} ms, "
        f"plain path {1e3 * result.plain_time:.3f} ms, fused {1e3 * result.fused_time:.3f} ms"
    )


def format_summary(results: Sequence[Result]) -> str:
    """Return a Markdown table with the geometric mean and the range of each row's ratios."""
    lines = ["| Feature | Baseline | Plain path | Fused | Fused, range | Goal |", "|---" * 6 + "|"]
    groups: dict[tuple[str, str, float], list[Result]] = {}
    for result in results:
        groups.setdefault((result.feature, result.baseline, result.goal), []).append(result)
    for (feature, baseline, goal), group in groups.items():
        plain = geometric_mean(result.baseline_time / result.plain_time for result in group)
        fused = [result.baseline_time / result.fused_time for result in group]
        lines.append(
            f"| {feature} | {baseline} | {plain:.2f} | {geometric_mean(fused):.2f} "
            f"| {min(fused):.2f} to {max(fused):.2f} | {goal:.2g} |"
        )
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.layers", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run tiny cases on the CPU")
    parser.add_argument("--no-steps", action="store_true", help="time single layers only")
    options = parser.parse_args(arguments)
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("no CUDA device is available; --rehearse runs on the CPU")
    device, results = "cpu" if options.rehearse else "cuda", []
    for measure in (measure_layers,) if options.no_steps else (measure_layers, measure_steps):
        for result in measure(device, options.rehearse):
            print(format_case(result), flush=True)
            results.append(result)
    hardware = "the CPU, as a rehearsal" if options.rehearse else torch.cuda.get_device_name()
    print(f"\nOn {hardware}, torch {torch.__version__}.\n\n{format_summary(results)}")


if __name__ == "__main__":
    main()
