"""The Triton kernels. They accumulate in float32 and use no atomics, so results repeat exactly.

Features are addressed as (sample, position, channel). In the kernels that read them, a program
handles one sample, ``BLOCK_C`` channels and one *split*: a run of tiles of ``BLOCK_L`` positions.

The float32 ``workspace`` is a stack of (B, C) planes: the four named below, then two planes of
partial sums for each split. One last element is nonzero if any sum is not finite.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

MEAN, STD, D_MEAN, GAIN, PARTIALS = map(tl.constexpr, range(5))  # GAIN is d_std / std
# Where write_gradient finds the terms that come from the statistics.
NO_TERMS, OWN_SUMS, PARTIAL_SUMS, STORED_TERMS = map(tl.constexpr, range(4))
_INFINITY = tl.constexpr(float("inf"))

# Triton would compile again for sizes that are 1 or a multiple of 16. ALIGNMENT replaces that.
_SIZES = "batch_size", "length", "channels", "prefix", "split_count", "tiles_per_split"
_compile_kernel = triton.jit(
    do_not_specialize=[*_SIZES, "batch_stride", "outer_stride", "running", "previous"]
)


@triton.jit
def _locate_program(
    program: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    split_count: tl.tensor,
    tiles_per_split: tl.tensor,
    batch_stride: tl.tensor,
    outer_stride: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the program's indices in a plane and their mask, its split, and its tile ``span``."""
    # These roundings change no value. They let the compiler prove that it may vectorize.
    batch_stride = batch_stride // ALIGNMENT * ALIGNMENT
    outer_stride = outer_stride // ALIGNMENT * ALIGNMENT
    block_count = tl.cdiv(channels, BLOCK_C)
    channel = program % block_count * BLOCK_C + tl.arange(0, BLOCK_C)
    split, sample = program // block_count % split_count, program // block_count // split_count
    if CHANNELS_LAST:
        channels = channels // ALIGNMENT * ALIGNMENT
        base, step = sample * batch_stride + channel, outer_stride
    else:
        length = length // ALIGNMENT * ALIGNMENT
        base, step = sample * batch_stride + channel * outer_stride, tl.full((), 1, tl.int32)
    start = split * tiles_per_split
    stop = tl.minimum(start + tiles_per_split, tl.cdiv(length, BLOCK_L))
    return sample * channels + channel, channel < channels, split, (start, stop, base, step, length)


@triton.jit
def _locate_tile(
    tile: tl.tensor, span: tl.tuple, is_channel: tl.tensor, prefix: tl.tensor, BLOCK_L: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return a tile's offsets, the mask of those in bounds, and the mask of non-prefix rows."""
    _, _, base, step, length = span
    position = tile * BLOCK_L + tl.arange(0, BLOCK_L)[:, None]
    mask = (position < length) & is_channel[None, :]
    return base[None, :] + position * step, mask, position >= prefix


@triton.jit
def _sum_tiles(
    z: tl.tensor,
    grad: tl.tensor,
    center: tl.tensor,
    span: tl.tuple,
    is_channel: tl.tensor,
    prefix: tl.tensor,
    HAS_GRAD: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the sums of ``w`` and ``w * (z - center)``, where ``w`` is grad or ``z - center``."""
    linear = tl.zeros((BLOCK_L, BLOCK_C), tl.float32)
    product = tl.zeros((BLOCK_L, BLOCK_C), tl.float32)
    for tile in range(span[0], span[1]):
        offsets, mask, is_position = _locate_tile(tile, span, is_channel, prefix, BLOCK_L)
        values = tl.load(z + offsets, mask, 0.0).to(tl.float32)
        centered = tl.where(mask & is_position, values - center[None, :], 0.0)
        weights = centered
        if HAS_GRAD:
            weights = tl.where(is_position, tl.load(grad + offsets, mask, 0.0).to(tl.float32), 0.0)
        linear += weights
        product += weights * centered
    return tl.sum(linear, 0), tl.sum(product, 0)


@triton.jit
def _load_pivot(
    z: tl.tensor, span: tl.tuple, is_channel: tl.tensor, prefix: tl.tensor
) -> tl.tensor:
    """Return the median of three positions. Sums about it avoid cancellation in the variance."""
    _, _, base, step, length = span
    gap = (length - prefix) // 4
    first = tl.load(z + base + (prefix + gap) * step, is_channel, 0.0).to(tl.float32)
    second = tl.load(z + base + (prefix + 2 * gap) * step, is_channel, 0.0).to(tl.float32)
    third = tl.load(z + base + (prefix + 3 * gap) * step, is_channel, 0.0).to(tl.float32)
    return tl.maximum(tl.minimum(first, second), tl.minimum(tl.maximum(first, second), third))


@triton.jit
def _add_partials(
    cells: tl.tensor, mask: tl.tensor, plane: tl.tensor, split_count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return both sums over all splits. ``cells`` point into the first plane."""
    linear = tl.load(cells + PARTIALS * plane, mask, 0.0)
    product = tl.load(cells + (PARTIALS + 1) * plane, mask, 0.0)
    for split in tl.range(1, split_count, loop_unroll_factor=8):
        linear += tl.load(cells + (2 * split + PARTIALS) * plane, mask, 0.0)
        product += tl.load(cells + (2 * split + PARTIALS + 1) * plane, mask, 0.0)
    return linear, product


@_compile_kernel
def sum_features(
    z: tl.tensor,
    grad: tl.tensor,
    workspace: tl.tensor,
    batch_size: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    prefix: tl.tensor,
    split_count: tl.tensor,
    tiles_per_split: tl.tensor,
    batch_stride: tl.tensor,
    outer_stride: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_C: tl.constexpr,
    HAS_GRAD: tl.constexpr,
) -> None:
    """Store each split's sums. In forward, the pivot goes in the MEAN plane."""
    index, is_channel, split, span = _locate_program(
        tl.program_id(0), length, channels, split_count, tiles_per_split, batch_stride,
        outer_stride, CHANNELS_LAST, ALIGNMENT, BLOCK_L, BLOCK_C,
    )  # fmt: skip
    cells, plane = workspace + index, batch_size * channels
    if HAS_GRAD:
        center = tl.load(cells + MEAN * plane, is_channel, 0.0)
    else:
        center = _load_pivot(z, span, is_channel, prefix)
        if split == 0:
            tl.store(cells + MEAN * plane, center, is_channel)
    linear, product = _sum_tiles(
        z, grad, center, span, is_channel, prefix, HAS_GRAD, BLOCK_L, BLOCK_C
    )
    tl.store(cells + (2 * split + PARTIALS) * plane, linear, is_channel)
    tl.store(cells + (2 * split + PARTIALS + 1) * plane, product, is_channel)
    if not HAS_GRAD:
        flag = workspace + (2 * split_count + PARTIALS) * plane
        tl.store(flag + tl.zeros_like(index), 1.0, is_channel & ~(product < _INFINITY))


@_compile_kernel
def write_output(
    z: tl.tensor,
    result: tl.tensor,
    workspace: tl.tensor,
    batch_size: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    prefix: tl.tensor,
    split_count: tl.tensor,
    tiles_per_split: tl.tensor,
    batch_stride: tl.tensor,
    outer_stride: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Store ``z + gain * (z - mean) + d_mean``."""
    # In reverse, so that the first programs find what sum_features left in the L2 cache.
    index, is_channel, _, span = _locate_program(
        tl.num_programs(0) - 1 - tl.program_id(0), length, channels, split_count, tiles_per_split,
        batch_stride, outer_stride, CHANNELS_LAST, ALIGNMENT, BLOCK_L, BLOCK_C,
    )  # fmt: skip
    cells, plane = workspace + index, batch_size * channels
    mean = tl.load(cells + MEAN * plane, is_channel, 0.0)[None, :]
    d_mean = tl.load(cells + D_MEAN * plane, is_channel, 0.0)[None, :]
    gain = tl.load(cells + GAIN * plane, is_channel, 0.0)[None, :]
    for tile in range(span[0], span[1]):
        offsets, mask, is_position = _locate_tile(tile, span, is_channel, prefix, BLOCK_L)
        values = tl.load(z + offsets, mask, 0.0).to(tl.float32)
        restyled = values + (gain * (values - mean) + d_mean)
        tl.store(result + offsets, tl.where(is_position, restyled, values), mask)


@_compile_kernel
def write_gradient(
    z: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    workspace: tl.tensor,
    batch_size: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    prefix: tl.tensor,
    split_count: tl.tensor,
    tiles_per_split: tl.tensor,
    batch_stride: tl.tensor,
    outer_stride: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_C: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Store ``(1 + gain) * grad + slope * (z - mean) + offset``."""
    index, is_channel, _, span = _locate_program(
        tl.num_programs(0) - 1 - tl.program_id(0), length, channels, split_count, tiles_per_split,
        batch_stride, outer_stride, CHANNELS_LAST, ALIGNMENT, BLOCK_L, BLOCK_C,
    )  # fmt: skip
    cells, plane = workspace + index, batch_size * channels
    mean = tl.load(cells + MEAN * plane, is_channel, 0.0)
    gain = tl.load(cells + GAIN * plane, is_channel, 0.0)
    if TERMS == STORED_TERMS:
        offset = tl.load(cells + PARTIALS * plane, is_channel, 0.0)
        slope = tl.load(cells + (PARTIALS + 1) * plane, is_channel, 0.0)
    elif TERMS != NO_TERMS:
        if TERMS == OWN_SUMS:
            linear, product = _sum_tiles(
                z, grad, mean, span, is_channel, prefix, True, BLOCK_L, BLOCK_C
            )
        else:
            linear, product = _add_partials(cells, is_channel, plane, split_count)
        std, weight = tl.load(cells + STD * plane, is_channel, 1.0), -gain / (length - prefix)
        offset, slope = weight * linear, weight * product / (std * std)
    for tile in range(span[0], span[1]):
        offsets, mask, is_position = _locate_tile(tile, span, is_channel, prefix, BLOCK_L)
        incoming = tl.load(grad + offsets, mask, 0.0).to(tl.float32)
        change = gain[None, :] * incoming
        if TERMS != NO_TERMS:
            centered = tl.load(z + offsets, mask, 0.0).to(tl.float32) - mean[None, :]
            change += slope[None, :] * centered + offset[None, :]
        tl.store(result + offsets, tl.where(is_position, incoming + change, incoming), mask)


# In the kernels below, a program handles the whole batch for BLOCK_C channels. Several threads may
# load one element, so a barrier separates the loads from the stores that overwrite them.


@triton.jit
def _locate_batch(
    batch_size: tl.tensor, channels: tl.tensor, BLOCK_B: tl.constexpr, BLOCK_C: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the sample indices (BLOCK_B, 1), the channel indices (1, BLOCK_C) and their mask."""
    sample = tl.arange(0, BLOCK_B)[:, None]
    channel = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    return sample, channel, (sample < batch_size) & (channel < channels)


@triton.jit
def _finish_moments(
    cells: tl.tensor,
    mask: tl.tensor,
    plane: tl.tensor,
    split_count: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
) -> tuple[tl.tensor, ...]:
    linear, product = _add_partials(cells, mask, plane, split_count)
    excess = linear / count
    std = tl.sqrt(tl.maximum(product / count - excess * excess, 0.0) + eps)
    return tl.load(cells + MEAN * plane, mask, 0.0) + excess, std


@triton.jit
def _center_batch(
    values: tl.tensor, mask: tl.tensor, batch_size: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the deviations from the batch's mean, and their variance (1, BLOCK_C)."""
    batch_mean = tl.sum(tl.where(mask, values, 0.0), 0)[None, :] / batch_size
    centered = tl.where(mask, values - batch_mean, 0.0)
    return centered, tl.sum(centered * centered, 0)[None, :] / batch_size


@triton.jit
def _store_style(
    cells: tl.tensor,
    mask: tl.tensor,
    plane: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
    d_mean: tl.tensor,
    d_std: tl.tensor,
) -> None:
    tl.debug_barrier()
    tl.store(cells + MEAN * plane, mean, mask)
    tl.store(cells + STD * plane, std, mask)
    tl.store(cells + D_MEAN * plane, d_mean, mask)
    tl.store(cells + GAIN * plane, d_std / std, mask)


@_compile_kernel
def compute_gpsa_changes(
    workspace: tl.tensor,
    eps: tl.tensor,
    noise: tl.tensor,
    strength: tl.tensor,
    running: tl.tensor,
    previous: tl.tensor,
    decay: tl.tensor,
    batch_size: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    prefix: tl.tensor,
    split_count: tl.tensor,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Also update both buffers. For a batch of one, one program must cover all channels."""
    sample, channel, mask = _locate_batch(batch_size, channels, BLOCK_B, BLOCK_C)
    index, plane, is_channel = (
        sample * channels + channel,
        batch_size * channels,
        channel < channels,
    )
    mean, std = _finish_moments(workspace + index, mask, plane, split_count, length - prefix, eps)
    flag = workspace + (2 * split_count + PARTIALS) * plane
    is_finite = tl.load(flag + tl.zeros_like(channel)) == 0
    if BLOCK_B == 1:
        last_mean = tl.load(previous + channel, is_channel, 0.0)
        last_std = tl.load(previous + channels + channel, is_channel, 0.0)
        mean_variance = (mean - last_mean) * (mean - last_mean) / 2
        std_variance = (std - last_std) * (std - last_std) / 2
        total = tl.sum(tl.where(mask, mean_variance + std_variance, 0.0), 1)[:, None]
        is_valid = is_finite & (total > 0) & (last_std > 0)
        last_mean = tl.where(is_finite, mean, last_mean)
        last_std = tl.where(is_finite, std, last_std)
    else:
        _, mean_variance = _center_batch(mean, mask, batch_size)
        _, std_variance = _center_batch(std, mask, batch_size)
        is_valid = is_finite
        last_mean = tl.zeros_like(mean_variance)
        last_std = last_mean
    is_updated = is_valid & (mean_variance + std_variance < _INFINITY)
    u_mean = tl.load(running + channel, is_channel, 0.0)
    u_std = tl.load(running + channels + channel, is_channel, 0.0)
    u_mean = tl.where(is_updated, decay * u_mean + (1 - decay) * mean_variance, u_mean)
    u_std = tl.where(is_updated, decay * u_std + (1 - decay) * std_variance, u_std)
    d_mean = strength * tl.sqrt(u_mean) * tl.load(noise + index, mask, 0.0)
    d_std = strength * tl.sqrt(u_std) * tl.load(noise + plane + index, mask, 0.0)
    _store_style(workspace + index, mask, plane, mean, std, d_mean, d_std)
    tl.store(running + channel, u_mean, is_channel)
    tl.store(running + channels + channel, u_std, is_channel)
    tl.store(previous + channel, last_mean, is_channel)
    tl.store(previous + channels + channel, last_std, is_channel)


@_compile_kernel
def compute_dsu_changes(
    workspace: tl.tensor,
    eps: tl.tensor,
    noise: tl.tensor,
    strength: tl.tensor,
    batch_size: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    prefix: tl.tensor,
    split_count: tl.tensor,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    sample, channel, mask = _locate_batch(batch_size, channels, BLOCK_B, BLOCK_C)
    index, plane = sample * channels + channel, batch_size * channels
    mean, std = _finish_moments(workspace + index, mask, plane, split_count, length - prefix, eps)
    _, mean_variance = _center_batch(mean, mask, batch_size)
    _, std_variance = _center_batch(std, mask, batch_size)
    d_mean = strength * tl.sqrt(mean_variance + eps) * tl.load(noise + index, mask, 0.0)
    d_std = strength * tl.sqrt(std_variance + eps) * tl.load(noise + plane + index, mask, 0.0)
    _store_style(workspace + index, mask, plane, mean, std, d_mean, d_std)


@_compile_kernel
def compute_mixstyle_changes(
    workspace: tl.tensor,
    eps: tl.tensor,
    partners: tl.tensor,
    weights: tl.tensor,
    batch_size: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    prefix: tl.tensor,
    split_count: tl.tensor,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    sample, channel, mask = _locate_batch(batch_size, channels, BLOCK_B, BLOCK_C)
    plane, count = batch_size * channels, length - prefix
    cells = workspace + sample * channels + channel
    partner = tl.load(partners + sample, sample < batch_size, 0)
    weight = tl.load(weights + sample, sample < batch_size, 0.0)
    mean, std = _finish_moments(cells, mask, plane, split_count, count, eps)
    partner_mean, partner_std = _finish_moments(
        workspace + partner * channels + channel, mask, plane, split_count, count, eps
    )
    d_mean, d_std = weight * (partner_mean - mean), weight * (partner_std - std)
    _store_style(cells, mask, plane, mean, std, d_mean, d_std)


@triton.jit
def _backpropagate_batch_deviation(
    moment: tl.tensor, weighted: tl.tensor, mask: tl.tensor, batch_size: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    """Return DSU's gradient for ``moment``, given its change times that change's gradient."""
    centered, variance = _center_batch(moment, mask, batch_size)
    return centered * tl.sum(weighted, 0)[None, :] / (batch_size * (variance + eps))


@_compile_kernel
def compute_dsu_terms(
    workspace: tl.tensor,
    eps: tl.tensor,
    batch_size: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    prefix: tl.tensor,
    split_count: tl.tensor,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Replace the first split's sums with the offset and slope that write_gradient reads."""
    sample, channel, mask = _locate_batch(batch_size, channels, BLOCK_B, BLOCK_C)
    plane, count = batch_size * channels, length - prefix
    cells = workspace + sample * channels + channel
    linear, product = _add_partials(cells, mask, plane, split_count)
    mean, std = tl.load(cells + MEAN * plane, mask, 0.0), tl.load(cells + STD * plane, mask, 1.0)
    d_mean = tl.load(cells + D_MEAN * plane, mask, 0.0)
    gain = tl.load(cells + GAIN * plane, mask, 0.0)
    g_mean = _backpropagate_batch_deviation(mean, d_mean * linear, mask, batch_size, eps)
    g_std = _backpropagate_batch_deviation(std, gain * product, mask, batch_size, eps)
    tl.debug_barrier()
    tl.store(cells + PARTIALS * plane, (g_mean - gain * linear) / count, mask)
    tl.store(cells + (PARTIALS + 1) * plane, (g_std - gain * product / std) / (std * count), mask)
