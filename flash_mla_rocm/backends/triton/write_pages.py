"""The kernel that stores tokens' keys and values in a GQA cache."""

import triton
import triton.language as tl

from .caches import Source, load_source, numbered
from .codecs import encode
from .pages import SCALE_ARGUMENTS, Layout, Scales, pointers_to, scales_at
from .storage import Tokens


@triton.jit
def _write(
    source: Source,
    layout: Layout,
    scales: Scales,
    numbers: tl.tensor,
    tokens: Tokens,
    CHANNELS: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """Divisions are `div_rn`, since Triton's `/` is approximate and the bytes must not vary."""
    values = load_source(source, numbers, tokens.head, tokens.present, CHANNELS, 0)
    if layout.code != "bf16" and layout.code != "fp16":
        values = values.to(tl.float32)
        if LARGEST > 0:
            amax = tl.max(tl.where(values != values, 0.0, tl.abs(values)), 1)
            scale = tl.div_rn(amax, tl.full(amax.shape, LARGEST, tl.float32))
            scale = tl.where(scale == 0, 1.0, scale)
            tl.store(scales_at(scales, tokens), scale, tokens.present)
        else:
            given = tokens.present & (scales.head_stride >= 0)
            scale = tl.load(scales_at(scales, tokens), given, 1.0)
        values = tl.div_rn(values, scale[:, None])
    channels = tl.arange(0, CHANNELS)
    mask = tokens.present[:, None] & (channels < layout.channels)[None, :]
    tl.store(pointers_to(layout, tokens, channels), encode(values, layout.code), mask)


@triton.jit(do_not_specialize=SCALE_ARGUMENTS + "count heads slots capacity page_size".split())
def write_pages_kernel(
    key: Source,
    value: Source,
    keys: Layout,
    k_scale: tl.tensor,
    k_scale_page_stride: tl.int64,
    k_scale_token_stride: tl.int64,
    k_scale_head_stride: tl.int64,
    values: Layout,
    v_scale: tl.tensor,
    v_scale_page_stride: tl.int64,
    v_scale_token_stride: tl.int64,
    v_scale_head_stride: tl.int64,
    count: tl.int64,
    heads: tl.int64,
    slots: tl.tensor,
    capacity: tl.int64,
    page_size: tl.int64,
    VECTORS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """A program takes `VECTORS` pairs of token and head. `KEY` and `VALUE` are padded widths.

    If `LARGEST` is positive it finds the scales, such that a vector's largest number is that.
    """
    vectors = numbered(VECTORS)
    numbers = vectors // heads
    slot = tl.load(slots + numbers, mask=numbers < count, other=-1).to(tl.int64)
    present = (slot >= 0) & (slot < capacity)
    tokens = Tokens(vectors % heads, slot // page_size, slot % page_size, present)
    key_scales = Scales(k_scale, k_scale_page_stride, k_scale_token_stride, k_scale_head_stride)
    value_scales = Scales(v_scale, v_scale_page_stride, v_scale_token_stride, v_scale_head_stride)
    _write(key, keys, key_scales, numbers, tokens, KEY, LARGEST)
    _write(value, values, value_scales, numbers, tokens, VALUE, LARGEST)
