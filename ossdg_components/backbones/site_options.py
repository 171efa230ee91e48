"""Layer options that have one value for each site."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ..style.base import StyleLayer
from .sites import FeatureSite


def split_options(
    layer: Callable[..., StyleLayer], options: Mapping[str, Any], sites: list[FeatureSite]
) -> list[dict[str, Any]]:
    """Return each site's options.

    A list, tuple or dict holds one value for each site if the option is a scalar. Any other option
    reaches every layer unchanged, as a layer of the user's may take a range or a table.
    """
    site_options: list[dict[str, Any]] = [{} for _ in sites]
    for name, value in options.items():
        values = dict.fromkeys(range(len(sites)), value)
        if isinstance(value, Mapping) and (_is_scalar(layer, name) or _names_sites(value, sites)):
            values = _index_by_site(name, value, sites)
        elif isinstance(value, list | tuple) and _is_scalar(layer, name):
            if len(value) != len(sites):
                raise ValueError(
                    f"{name} must have one value for each of the {len(sites)} sites "
                    f"{[site.name for site in sites]}, got {len(value)}"
                )
            values = dict(enumerate(value))
        for index, site_value in values.items():
            site_options[index][name] = site_value
    return site_options


def _is_scalar(layer: Callable[..., StyleLayer], name: str) -> bool:
    """Return whether the first constructor that declares the option gives it a scalar default."""
    for constructor in (*getattr(layer, "__mro__", [layer]), StyleLayer):
        if parameter := inspect.signature(constructor).parameters.get(name):
            return isinstance(parameter.default, int | float | str)
    return False


def _names_sites(values: Mapping[Any, Any], sites: list[FeatureSite]) -> bool:
    return any(site.name in values or site.module_name in values for site in sites)


def _index_by_site(
    name: str, values: Mapping[Any, Any], sites: list[FeatureSite]
) -> dict[int, Any]:
    valid_keys = {key for site in sites for key in (site.name, site.module_name)}
    if unknown_keys := [key for key in values if key not in valid_keys]:
        raise ValueError(
            f"{name} has values for {unknown_keys}, which are not among the sites "
            f"{[site.name for site in sites]}"
        )
    return {
        index: values[key]
        for index, site in enumerate(sites)
        for key in (site.module_name, site.name)
        if key in values
    }
