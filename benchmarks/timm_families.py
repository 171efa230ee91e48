"""Check insertion on one model of every timm family, and write the compatibility table.

python -m benchmarks.timm_families [--family resnet swin_transformer] [--write]
"""

import argparse
import copy
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from ossdg_components import TimmEncoder, insert_style_aug, remove_style_aug, style_aug_layers
from ossdg_components._torch_compat import tree_leaves

TABLE = Path(__file__).parents[1] / "docs" / "_tables" / "timm_families.md"


def find_smallest_model(family: str) -> str:
    """Return the model with the fewest parameters, among four whose names suggest a small one."""
    hints = ("atto", "femto", "pico", "nano", "10t", "xx", "tiny", "xs", "_t", "small", "0", "base")
    names = timm.list_models(module=family)
    names = [name for name in names if not name.startswith("test_")] or names
    names.sort(key=lambda name: next((i for i, hint in enumerate(hints) if hint in name), 99))
    return min(names[:4], key=_count_parameters)


@cache
def _count_parameters(name: str) -> int:
    try:
        with torch.device("meta"):
            return sum(each.numel() for each in timm.create_model(name).parameters())
    except RuntimeError, NotImplementedError:  # some constructors read their tensors
        return 0


def _create_model(name: str) -> Any:
    """To keep the sweep short, large images are shrunk and large transformers get four blocks."""
    options: dict[str, Any] = {}
    if (config := timm.get_pretrained_cfg(name)) and config.input_size[1] > 384:
        options["pretrained_cfg_overlay"] = {"input_size": (3, 224, 224)}
        options["img_size"] = 224
    if _count_parameters(name) > 60e6:
        options["depth"] = 4
    for dropped in ((), ("img_size",), ("depth",)):
        with suppress(TypeError):
            return timm.create_model(name, **{k: v for k, v in options.items() if k not in dropped})
    return timm.create_model(name, pretrained_cfg_overlay=options.get("pretrained_cfg_overlay"))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _run_training_pass(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and the images' gradient, requiring that each layer ran once."""
    runs: Counter[Any] = Counter()
    layers = list(style_aug_layers(model).values())
    hooks = [each.register_forward_hook(lambda layer, *_: runs.update([layer])) for each in layers]
    for layer in layers:
        layer.reset_parameters()  # type: ignore[operator]
    torch.manual_seed(0)
    images = images.clone().requires_grad_()
    output = tree_leaves(model.train()(images))[0]
    _require(all(runs[layer] == 1 for layer in layers), "a layer did not run exactly once")
    for hook in hooks:
        hook.remove()
    return output.detach(), torch.autograd.grad(output.square().sum(), images)[0]


def check_model(name: str) -> dict[str, str]:
    """Return the model's row of the table, or raise."""
    torch.manual_seed(0)
    model = _create_model(name).eval().requires_grad_(False)
    for weight in model.parameters():
        if not weight.any():  # a zero head or branch would hide a layer's effect
            weight.normal_(std=0.02)
    input_config = timm.models.get_model_input_config(model)
    channels, size, _ = input_config["input_size"]
    images = torch.randn(2, channels, size, size)
    if not input_config["fixed_input_size"]:
        with suppress(RuntimeError, AssertionError):  # train at another size than the traced one
            model(smaller := torch.randn(2, channels, 128, 128))
            images = smaller
    images[1] = 2 * images[1] + 1
    plain_output, plain_state = model(images), copy.copy(model.state_dict())

    layers = style_aug_layers(insert_style_aug(model, p=1.0))
    model.load_state_dict(plain_state)
    _require(torch.equal(model(images), plain_output), "the eval output changed")

    encoder = TimmEncoder(model, example_input=images)
    spatial, pooled = encoder(images)
    _require(spatial.shape[:2] == (2, encoder.num_channels), "the map has the wrong shape")
    _require(spatial.dim() == 4 and spatial.shape[2] == spatial.shape[3] > 1, "no square map")
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    _require(torch.allclose(pooled, expected, atol=1e-5), "the pooled features are wrong")

    reached = set()

    def record_gradient(layer: Any, _: Any, output: Tensor) -> None:
        output.register_hook(lambda grad: reached.add(layer) if grad.any() else None)

    hooks = [layer.register_forward_hook(record_gradient) for layer in layers.values()]
    _, gradient = _run_training_pass(model, images)
    for hook in hooks:
        hook.remove()
    _require(gradient.isfinite().all(), "the gradient is not finite")
    _require(len(reached) == len(layers), "a layer does not reach the output")
    try:
        model.set_grad_checkpointing(True)
    except AssertionError, AttributeError, NotImplementedError:
        checkpointing = "not in timm"
    else:
        error = (_run_training_pass(model, images)[1] - gradient).norm() / gradient.norm()
        _require(error < 1e-4, f"checkpointed gradients are {error:.1e} off")
        checkpointing = "exact"
    _require(remove_style_aug(model).state_dict().keys() == plain_state.keys(), "keys changed")

    layouts = [
        layer.layout + (f"+{layer.num_prefix_tokens}" if layer.num_prefix_tokens else "")
        for layer in layers.values()
    ]
    return {
        "Model": f"`{name}`",
        "Default sites": ", ".join(f"`{site}`" for site in layers),
        "Layout": ", ".join(dict.fromkeys(layouts)),
        "Checkpointing": checkpointing,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", default=timm.list_modules())
    parser.add_argument(
        "--write", action="store_true", help="rewrite these families' rows in the docs"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    existing_rows = (
        TABLE.read_text("utf-8").splitlines()[4:] if arguments.write and TABLE.exists() else []
    )
    rows = {
        line.split()[1]: line for line in existing_rows if line.split()[1] in timm.list_modules()
    }
    for family in arguments.family:
        name = find_smallest_model(family)
        try:
            cells = list(check_model(name).values())
        except Exception as error:
            cells = [f"`{name}`", f"**Fails:** {error!r}", "", ""]
        rows[family] = f"| {' | '.join([family, *cells])} |"
        print(rows[family], flush=True)
    failures = sum("**Fails:**" in row for row in rows.values())
    summary = (
        f"{len(rows) - failures} of {len(rows)} families pass, on timm {timm.__version__} and "
        f"torch {torch.__version__.partition('+')[0]}, on the CPU."
    )
    print(summary)
    if arguments.write:
        head = ["| Family | Model | Default sites | Layout | Checkpointing |", "|---" * 5 + "|"]
        TABLE.write_text("\n".join([summary, "", *head, *sorted(rows.values()), ""]), "utf-8")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
