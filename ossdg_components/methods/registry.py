"""The built-in methods by name, and finding a user's method."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any

from .adaptation.adabn import AdaBN
from .adaptation.ati import ATI
from .adaptation.dan import DAN
from .adaptation.dann import DANN
from .adaptation.froda import DFRODA
from .adaptation.kase import KASE
from .adaptation.osbp import OSBP
from .adaptation.ovanet import OVANet
from .base import Method
from .classifier import OpenSetClassifier
from .erm import ERM
from .generalization.ada import ADA
from .generalization.crossmatch import CrossMatch
from .generalization.debug import DEBUG
from .generalization.l2d import L2D
from .generalization.onering import OneRing
from .probe import Probe

METHODS: dict[str, type[Method]] = {
    "probe": Probe,
    "erm": ERM,
    "debug": DEBUG,
    "ada": ADA,
    "ada-cm": CrossMatch,
    "l2d-ova": L2D,
    "onering": OneRing,
    "kase": KASE,
    "dan": DAN,
    "dann": DANN,
    "adabn": AdaBN,
    "osbp": OSBP,
    "ovanet": OVANet,
    "ati": ATI,
    "d-froda": DFRODA,
}

type MethodFactory = Callable[..., Method]


@dataclass(frozen=True)
class MethodSpec:
    """A method or one of its ablations, before it has settings and a classifier."""

    name: str
    factory: MethodFactory
    ablation: Mapping[str, Any] = field(default_factory=dict)

    @property
    def method_class(self) -> type[Method]:
        """The class that declares the presets; ``Method`` for a plain function."""
        factory = self.factory.func if isinstance(self.factory, partial) else self.factory
        return factory if isinstance(factory, type) and issubclass(factory, Method) else Method

    @property
    def option_sections(self) -> list[str]:
        """The section names of the options of the class and of its ancestors, nearest first."""
        owners = [base for base in self.method_class.__mro__ if vars(base).get("Options")]
        return [_convert_to_snake_case(owner.__name__) for owner in owners]

    @property
    def options_section(self) -> str | None:
        """The name under which the method's options are set, if its constructor takes any."""
        sections = self.option_sections
        has_options = sections and len(inspect.signature(self.factory).parameters) > 1
        return sections[0] if has_options else None

    @property
    def default_preset(self) -> str:
        presets = self.method_class.presets
        fallback = "quick" if "quick" in presets else next(iter(presets))
        class_default: str = vars(self.method_class).get("default_preset", fallback)
        return str(self.ablation.get("preset", class_default))

    @property
    def overrides(self) -> dict[str, Any]:
        """The ablation's changes to the settings."""
        return {k: v for k, v in self.ablation.items() if k not in ("preset", "summary")}

    @property
    def summary(self) -> str:
        first_line = (self.method_class.__doc__ or "").strip().partition("\n")[0]
        return str(self.ablation.get("summary", first_line.removesuffix(".")))

    def build(self, classifier: OpenSetClassifier, options: Any) -> Method:
        """Construct the method, with ``options`` if it takes any."""
        takes_options = self.options_section is not None
        method = self.factory(classifier, options) if takes_options else self.factory(classifier)
        if not isinstance(method, Method):
            raise TypeError(f"method must construct a Method, got {type(method).__name__}")
        if takes_options and getattr(method, "options", None) == self.method_class.Options():
            method.options = options  # the constructor may not have passed them to Method
        return method


@cache
def list_methods() -> dict[str, MethodSpec]:
    """Return every built-in method, each followed by its ablations."""
    return {
        name: MethodSpec(name, method_class, ablation)
        for method_name, method_class in METHODS.items()
        for name, ablation in {method_name: {}, **vars(method_class).get("ablations", {})}.items()
    }


def list_option_classes() -> dict[str, type]:
    """Return the options class of every built-in method, by section name."""
    return {
        spec.options_section: spec.method_class.Options
        for spec in list_methods().values()
        if spec.options_section
    }


def find_method(method: str | MethodFactory | MethodSpec) -> MethodSpec:
    """Resolve a name, ``module:Class``, ``module:Class:ablation``, a class or a function."""
    if isinstance(method, MethodSpec):
        return method
    if isinstance(method, str) and method in list_methods():
        return list_methods()[method]
    if isinstance(method, str):
        spec = _import_method(method)
    elif callable(method):
        factory = method.func if isinstance(method, partial) else method
        spec = MethodSpec(getattr(factory, "__name__", type(factory).__name__), method)
    else:
        raise TypeError(f"method must be a name or a Method subclass, got {method!r}")
    if spec.options_section and not is_dataclass(spec.method_class.Options):
        raise TypeError(f"{spec.name}.Options must be a dataclass: add @dataclass(frozen=True)")
    return spec


def _import_method(name: str) -> MethodSpec:
    module_name, _, qualified_name = name.partition(":")
    class_name, _, ablation_name = qualified_name.partition(":")
    if not class_name:
        matches = get_close_matches(name, list_methods(), 1)
        raise ValueError(
            f"method must be one of {', '.join(list_methods())}, or module:Class, got {name!r}"
            + (f". Did you mean {matches[0]!r}?" if matches else "")
        )
    module_path = Path(module_name.removesuffix(".py"))
    search_directory = str(module_path.parent.resolve())
    sys.path.insert(0, search_directory)  # an installed command does not search it by itself
    try:
        factory = pkgutil.resolve_name(f"{module_path.name}:{class_name}")
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import the method {name!r}: {error}") from error
    finally:
        sys.path.remove(search_directory)
    if not callable(factory) or (isinstance(factory, type) and not issubclass(factory, Method)):
        raise ValueError(f"{name} must be a subclass of Method, got {factory!r}")
    if not ablation_name:
        return MethodSpec(class_name, factory)
    ablations = getattr(factory, "ablations", {})
    if ablation_name not in ablations:
        raise ValueError(f"{class_name} has the ablations {list(ablations)}, not {ablation_name!r}")
    return MethodSpec(f"{class_name}-{ablation_name}", factory, ablations[ablation_name])


def _convert_to_snake_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", class_name).lower()
