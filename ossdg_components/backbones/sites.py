"""The feature maps that a module returns, and where a style layer attaches for each."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import cast

from torch import nn

from .._torch_compat import BatchNorm
from ..style.layout import Layout, LayoutName
from .geometry import compute_stride, count_positions, list_possible_layouts
from .inputs import CONVOLUTIONS, ExampleInput
from .tracing import Call, Output, trace_model, trace_wider_input


@dataclass(frozen=True)
class FeatureSite:
    """A module output at which a style layer can be inserted, from :func:`feature_sites`.

    The output is a feature map that the module returns once in each forward pass.

    Example:
        >>> feature_sites(timm.create_model("resnet18"))[1]
        FeatureSite(name='layer1', channels=64, stride=4, layout='NCHW', num_prefix_tokens=0)
    """

    name: str
    """The module's name. ``name[i]`` is the i-th of several outputs."""
    channels: int
    """The number of channels of the feature map."""
    stride: int
    """The input's height divided by the map's, rounded. For a signal, the ratio of the lengths."""
    layout: LayoutName
    """The order of the map's dimensions, as in :class:`StyleLayer`."""
    num_prefix_tokens: int
    """The number of class or register tokens before the patch tokens."""
    host: str = field(repr=False)
    """The module whose ``forward`` runs the layer: the named one, or its last block."""
    leaf: int = field(repr=False)
    """The map's index in the host's flattened return value."""

    @property
    def module_name(self) -> str:
        """``name`` without the output index."""
        return self.name.partition("[")[0]


class UnusableSiteError(ValueError):
    """A module cannot take a style layer; the message gives the reason."""


class SiteFinder:
    """Looks up, in one traced forward pass, what a module returns and where to attach to it."""

    def __init__(self, model: nn.Module, example_input: ExampleInput | None) -> None:
        self.trace = trace_model(model, example_input)
        self.model = self.trace.root.module
        self._image_size = self.trace.image_shape[2:]
        self._layouts: dict[tuple[int, ...], list[Layout]] = {}

    def find_sites(self, name: str) -> list[FeatureSite]:
        """Return one site for each distinct feature map that the named module returns."""
        try:
            module = self.model.get_submodule(name)
        except AttributeError:
            raise UnusableSiteError("is not a module of the model") from None
        host = self._find_host(module)
        maps = {each.identity: each for each in reversed(self._list_maps(host))}
        if len(maps) > 1:
            maps = {key: each for key, each in maps.items() if self._covers_image(host, each)}
            read_times = self.trace.flow.last_read_times
            used = [key for key in maps if read_times.get(key, -1) > host.end_time]
            maps = {key: maps[key] for key in used or maps}
        if not maps:
            shapes = [output.shape for output in host.outputs]
            raise UnusableSiteError(f"returns no feature map, only the shapes {shapes}")
        return [
            self._build_site(f"{name}[{output.leaf}]" if len(maps) > 1 else name, host, output)
            for output in sorted(maps.values(), key=lambda each: each.leaf)
        ]

    def find_usable_sites(self, name: str) -> list[FeatureSite]:
        """Return the module's sites, or an empty list where :meth:`find_sites` raises."""
        with suppress(UnusableSiteError):
            return self.find_sites(name)
        return []

    def get_call(self, site: FeatureSite) -> Call:
        return self.trace.calls[self.model.get_submodule(site.host)][0]

    def get_output(self, site: FeatureSite) -> Output:
        return next(each for each in self.get_call(site).outputs if each.leaf == site.leaf)

    def list_strides(self, call: Call) -> list[int]:
        """Return the stride of each feature map that the call returned, except pooled ones."""
        has_kernel = any(
            isinstance(each.module, CONVOLUTIONS) and max(each.module.kernel_size) > 1
            for each in call.weighted_calls
        )
        maps, strides = self._list_maps(call), []
        for output in maps:
            # Both 2-D layouts of one shape have the same grid, so the first will do.
            is_2d = len(self._image_size) == 2
            layout = self._list_layouts(output)[0] if is_2d else self._choose_layout(call, output)
            # A small image shrinks to one position in the last stage, which is not pooling.
            is_stage = has_kernel and len(maps) == 1 and layout.channel_dim == 1
            if is_stage or count_positions(output.shape, layout) > 1:
                strides.append(self._compute_stride(output.shape, layout))
        return strides

    def _find_host(self, module: nn.Module) -> Call:
        # timm's gradient checkpointing runs a Sequential's children without calling it.
        if type(module).forward is nn.Sequential.forward and len(cast(nn.Sequential, module)):
            with suppress(UnusableSiteError):
                return self._find_host(cast(nn.Sequential, module)[-1])
        calls = self.trace.calls.get(module, [])
        if len(calls) != 1:
            raise UnusableSiteError(f"runs {len(calls)} times in a forward pass, not once")
        if not isinstance(module, BatchNorm):
            return calls[0]
        # Conversion to SyncBatchNorm replaces the norm, but keeps the activation inside timm's.
        for child in reversed(calls[0].children):
            if child.outputs and child.outputs[0].identity == calls[0].outputs[0].identity:
                return self._find_host(child.module)
        raise UnusableSiteError(
            "is a BatchNorm, and converting to SyncBatchNorm would drop a layer attached to it"
        )

    def _list_maps(self, call: Call) -> list[Output]:
        return [output for output in call.outputs if self._list_layouts(output)]

    def _list_layouts(self, output: Output) -> list[Layout]:
        if output.shape not in self._layouts:
            self._layouts[output.shape] = list_possible_layouts(
                output.shape,
                self.trace.image_shape,
                self.model,
                self.trace.flow.prefix_token_counts,
            )
        return self._layouts[output.shape]

    def _build_site(self, name: str, host: Call, output: Output) -> FeatureSite:
        layout = self._choose_layout(host, output)
        return FeatureSite(
            name,
            output.shape[layout.channel_dim],
            self._compute_stride(output.shape, layout),
            layout.name,
            layout.num_prefix_tokens,
            host.name,
            output.leaf,
        )

    def _compute_stride(self, shape: tuple[int, ...], layout: Layout) -> int:
        if len(self._image_size) == 3 and len(shape) == 3:
            # The number of tokens does not give their grid, but the patch embedding's output does.
            for call in self.trace.root.weighted_calls:
                grid = call.outputs[0].shape[2:] if isinstance(call.module, nn.Conv3d) else ()
                if grid and prod(grid) == count_positions(shape, layout):
                    return compute_stride(call.outputs[0].shape, Layout("NCDHW"), self._image_size)
        return compute_stride(shape, layout, self._image_size)

    def _covers_image(self, host: Call, output: Output) -> bool:
        """Tell a map from the class token or hidden state that is returned beside it."""
        wider_shapes = self._wider_shapes.get(host.name, {})
        grown = [
            each for each in host.outputs if wider_shapes.get(each.leaf, each.shape) != each.shape
        ]
        grows_with_image = not grown or any(each is output for each in grown)
        return grows_with_image and count_positions(output.shape, self._list_layouts(output)[0]) > 1

    def _choose_layout(self, host: Call, output: Output) -> Layout:
        layouts = self._list_layouts(output)
        return layouts[-1 if len(layouts) > 1 and self._has_channels_last(host, output) else 0]

    def _has_channels_last(self, host: Call, output: Output) -> bool:
        """Decide between channels first and last, for a shape that allows both."""
        shape = output.shape
        is_linear, width = self._describe_last_layer(host, len(shape))
        matches_first, matches_last = shape[1] == width, shape[-1] == width
        if len(shape) != 4 and matches_last == is_linear and not (is_linear and matches_first):
            return is_linear
        wider_shape = self._wider_shapes.get(host.name, {}).get(output.leaf, shape)
        if wider_shape != shape:
            return wider_shape[-1] == shape[-1]
        # The model accepts one size only.
        if len(shape) != 4:
            return is_linear if matches_first == matches_last else matches_last
        for call in self.trace.root.walk():  # other blocks of this type have other widths
            if type(call.module) is type(host.module) and call.outputs:
                layouts = self._list_layouts(call.outputs[0])
                if len(layouts) == 1 and len(layouts[0].name) == 4:
                    return layouts[0].name == "NHWC"
        return isinstance(host.module, nn.Linear | nn.LayerNorm)

    def _describe_last_layer(self, host: Call, rank: int) -> tuple[bool, int | None]:
        """Return whether the latest layer with outputs of ``rank`` is linear, and its width."""
        for call in reversed(self.trace.root.weighted_calls):
            shape = call.outputs[0].shape if call.outputs else ()
            if call.end_time <= host.end_time and len(shape) == rank:
                is_linear = not hasattr(call.module, "out_channels")
                if shape[-2 if is_linear else -1] > 1:  # not channel attention on pooled values
                    return is_linear, shape[-1 if is_linear else 1]
        return False, None

    @cached_property
    def _wider_shapes(self) -> dict[str, dict[int, tuple[int, ...]]]:
        """By module name and leaf index, the output shapes for images of twice the width."""
        return {
            call.name: {output.leaf: output.shape for output in call.outputs}
            for call in trace_wider_input(self.trace)
        }
