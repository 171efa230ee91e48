"""List the sites in a timm model at which a style layer can be inserted."""

from typing import Any

from ..backbones.stages import describe_sites


def add_arguments(parser: Any, arguments: list[str]) -> None:
    parser.add_argument("model", help="the name of a timm model, such as resnet18")


def run_command(model: str) -> None:
    import timm

    if not timm.is_model(model):
        raise ValueError(f"{model!r} is not a timm model; timm.list_models() names them")
    print(describe_sites(timm.create_model(model)))
