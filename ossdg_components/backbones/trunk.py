"""Finding the blocks of a model's encoder in a traced forward pass.

The encoder runs from the first weighted layer until the resolution rises again. Its trunk is the
chain of blocks that all the features pass through.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from torch import nn

from .dataflow import Node, collect_ancestors
from .sites import SiteFinder
from .tracing import Call

MIN_PYRAMID_RESOLUTIONS = 3
_MAX_STEM_LAYERS = 6
_MIN_STACK_BLOCKS = 4
_MIN_ENCODER_LAYERS = 4
_DOMINANT_FRACTION = 0.6


def find_trunk(finder: SiteFinder) -> list[Call]:
    """Return the calls of the encoder's blocks, in the order in which they returned."""
    root = finder.trace.root
    if not root.weighted_calls:
        return list_blocks(finder)
    blocks = _drop_decoder(finder, list_blocks(finder))
    if stack := _find_stack(finder, blocks):
        return stack
    encoder = _find_encoder(finder, blocks)
    blocks = [call for call in blocks if call.end_time <= encoder.end_time]
    if compute_dilation(encoder.weighted_calls) > 1 and len(_list_resolutions(finder, blocks)) > 1:
        blocks = _merge_stage_blocks(finder, blocks)
    return [call for call in _drop_side_branches(finder, blocks) if finder.list_strides(call)]


def list_blocks(finder: SiteFinder) -> list[Call]:
    """Return the top-level calls, and those inside any that is a container and not a block."""
    root = finder.trace.root
    return list(_expand_containers(finder, root, _count_calls(root), set()))


def has_decoder(finder: SiteFinder) -> bool:
    blocks = list_blocks(finder)
    return len(_drop_decoder(finder, blocks)) < len(blocks)


def has_parallel_encoders(finder: SiteFinder) -> bool:
    """Return whether two independent branches each hold a quarter of the weighted layers."""
    layers = finder.trace.root.weighted_calls
    counts = Counter(call.outputs[0].node.first_layers for call in layers if call.outputs)
    large = [key for key, count in counts.items() if count >= max(len(layers) / 4, 3)]
    return any(first.isdisjoint(second) for first in large if first for second in large if second)


def compute_dilation(calls: Iterable[Call]) -> int:
    """Return the largest dilation among the calls' convolutions."""
    dilations = [getattr(call.module, "dilation", 1) for call in calls]
    return max((max(each) if isinstance(each, tuple) else 1 for each in dilations), default=1)


def _count_calls(call: Call) -> int:
    return sum(1 for _ in call.walk())


def _list_resolutions(finder: SiteFinder, calls: Iterable[Call]) -> set[int]:
    return {max(strides) for call in calls if (strides := finder.list_strides(call))}


def _expand_containers(
    finder: SiteFinder, parent: Call, total_count: int, parent_types: set[type]
) -> Iterator[Call]:
    for call in parent.children:
        module_type, call_count = type(call.module), _count_calls(call)
        is_sequential = isinstance(call.module, nn.Sequential)
        is_backbone = _is_backbone(finder, call)
        is_recursive = module_type in parent_types or any(  # as the levels of some U-Nets are
            type(each.module) is module_type for each in call.walk() if each is not call
        )
        is_dominant = call_count > _DOMINANT_FRACTION * total_count
        if not (is_sequential or is_backbone or is_recursive or is_dominant):
            yield call
            continue
        inner_total = call_count if is_backbone and not is_sequential else total_count
        inner = list(_expand_containers(finder, call, inner_total, parent_types | {module_type}))
        yield from inner
        if is_sequential or (
            len({output.identity for output in call.outputs}) == 1
            and len(_list_resolutions(finder, inner)) < MIN_PYRAMID_RESOLUTIONS
        ):
            yield call


def _is_backbone(finder: SiteFinder, call: Call) -> bool:
    """Return whether the call reads the images and is more than a stem or a first block."""
    layers = call.weighted_calls
    if len(layers) < _MIN_ENCODER_LAYERS or layers[0] is not finder.trace.root.weighted_calls[0]:
        return False
    strides = finder.list_strides(call)
    return len(strides) != 1 or strides[0] > 4


def _drop_decoder(finder: SiteFinder, blocks: list[Call]) -> list[Call]:
    """Omit the blocks after a feature pyramid, and those from the first that lowers the stride.

    A later block that downsamples the encoder's own features resumes the encoder, as in UNet++.
    """
    root = finder.trace.root
    pyramid = next(
        (
            call
            for call in root.walk()
            if _is_backbone(finder, call) and len(set(finder.list_strides(call))) > 1
        ),
        root,
    )
    encoder_blocks: list[Call] = []
    decoder_nodes: set[Node] = set()
    largest_stride, is_decoding = 0, False
    for call in blocks:
        stride = max(finder.list_strides(call), default=largest_stride)
        nodes = [output.node for output in call.outputs]
        if stride < largest_stride or call.end_time > pyramid.end_time:
            is_decoding = True
        elif is_decoding and stride > largest_stride:
            is_decoding = not decoder_nodes.isdisjoint(collect_ancestors(nodes))
        if is_decoding:
            decoder_nodes.update(nodes)
        else:
            encoder_blocks.append(call)
            if finder.find_usable_sites(call.name):
                largest_stride = stride
    return encoder_blocks


def _find_stack(finder: SiteFinder, blocks: list[Call]) -> list[Call]:
    """Return the sibling blocks of one type that form the model after its stem, as in a ViT."""
    if not (resolutions := _list_resolutions(finder, blocks)):
        return []
    groups: dict[tuple[type, str], list[Call]] = defaultdict(list)
    for call in blocks:
        if call.children and max(finder.list_strides(call), default=0) == max(resolutions):
            groups[type(call.module), call.name.rpartition(".")[0]].append(call)
    layers = [
        call for call in finder.trace.root.weighted_calls if call.end_time <= blocks[-1].end_time
    ]

    def is_stack(group: list[Call]) -> bool:
        stem_layer_count = sum(call.end_time < group[0].start_time for call in layers)
        holds_half = 2 * sum(len(call.weighted_calls) for call in group) >= len(layers)
        is_long = len(group) >= _MIN_STACK_BLOCKS and all(call.weighted_calls for call in group)
        is_large = holds_half or is_long if len(resolutions) == 1 else holds_half and is_long
        return is_large and stem_layer_count <= _MAX_STEM_LAYERS

    return max(filter(is_stack, groups.values()), key=len, default=[])


def _find_encoder(finder: SiteFinder, blocks: list[Call]) -> Call:
    """Return the innermost call that holds the first weighted layer and all the downsampling."""
    root, resolutions = finder.trace.root, _list_resolutions(finder, blocks)
    if len(resolutions) < MIN_PYRAMID_RESOLUTIONS:
        return root
    last_step = next(call for call in blocks if max(resolutions) in finder.list_strides(call))
    layer_count = sum(call.end_time <= blocks[-1].end_time for call in root.weighted_calls)
    return next(
        call
        for call in root.walk()
        if call.contains(root.weighted_calls[0])
        and call.contains(last_step)
        and (
            len(call.weighted_calls) > _MAX_STEM_LAYERS
            or 2 * len(call.weighted_calls) > layer_count
        )
    )


def _merge_stage_blocks(finder: SiteFinder, blocks: list[Call]) -> list[Call]:
    """Drop the blocks inside each Sequential of one resolution, so that it counts as a whole.

    In a dilated network, a stage's first block still has the previous stage's dilation.
    """
    inner_blocks: set[Call] = set()
    for call in blocks:
        inner = [each for each in blocks if each is not call and call.contains(each)]
        if isinstance(call.module, nn.Sequential) and len(_list_resolutions(finder, inner)) == 1:
            inner_blocks.update(inner)
    return [call for call in blocks if call not in inner_blocks]


def _drop_side_branches(finder: SiteFinder, blocks: list[Call]) -> Iterator[Call]:
    """Omit the calls that a skip connection bypasses.

    A skip connection across several resolutions, as in a U-Net, bypasses the trunk itself.
    """
    strides = [next(iter(finder.list_strides(call)), None) for call in blocks]
    block_set = set(blocks)
    last_reader_indices = {
        each.identity: index
        for index, call in enumerate(blocks)
        if block_set.isdisjoint(call.children)  # a container's input is read by its first block
        for each in call.inputs
    }
    live: set[int] = set()
    seen: set[int] = set()
    for index, call in enumerate(blocks):
        outputs = {each.identity for each in call.outputs}
        touched = outputs | {each.identity for each in call.inputs}
        for identity in touched - seen:
            start = index + (identity in outputs)
            if len(set(strides[start : last_reader_indices.get(identity, 0)]) - {None}) < 2:
                live.add(identity)
        seen |= touched
        live = {identity for identity in live if last_reader_indices.get(identity, 0) > index}
        if live <= outputs:
            yield call
