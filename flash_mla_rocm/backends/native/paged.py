"""Which paged-attention calls have native kernels, and their struct in csrc/params.h."""

from typing import Any, NamedTuple

from torch import Tensor

from ... import timeline
from ...checks import INT32_MAX
from ...device import CDNA, hardware
from ...formats import Pages
from ...memo import Memo
from ...params import PagedAttentionParams
from .launch import FORMATS, HALF_FORMATS, Launch, Struct, vector

_RUN_BYTES = 16


class Kernels(NamedTuple):
    """What an architecture has kernels for. Widths are those of a key and a value."""

    row_widths: set[tuple[int, int]]  # of 16-bit caches whose tokens are contiguous rows
    byte_row_widths: set[tuple[int, int]]  # of such 8-bit caches
    other_widths: set[tuple[int, int]]  # of the other layouts
    byte_formats: set[str]


_HOPPER_WIDTHS = {(64, 64), (128, 128), (192, 128), (192, 192), (256, 256)}
_KERNELS = {"sm90": Kernels(_HOPPER_WIDTHS, _HOPPER_WIDTHS, {(128, 128)}, {"fp8_e4m3", "int8"})}

_CDNA_KERNELS = Kernels(
    {(64, 64), (128, 128), (192, 128), (256, 256)},
    {(64, 64), (128, 128)},
    {(64, 64), (128, 128)},
    {"fp8_e4m3", "fp8_e4m3fnuz", "fp8_e5m2", "int8"},
)
_KERNELS |= dict.fromkeys(CDNA, _CDNA_KERNELS)


class Runs(NamedTuple):
    """The fields of the C++ `Pages` that say where its runs of 16 bytes lie."""

    along_tokens: bool
    page_stride: int
    head_stride: int
    token_stride: int
    channel_stride: int


def _steps(sizes: tuple[int, ...], strides: tuple[int, ...], x: int) -> tuple[int, int]:
    """An axis's strides from run to run and from element to element, or -1 where there is none."""
    (packs, pack), (pack_stride, stride) = sizes, strides
    if pack == 1:
        return (x if pack_stride == 1 and packs % x == 0 else -1), pack_stride * (packs > 1)
    return (pack_stride * (packs > 1) if (pack, stride) == (x, 1) else -1), -1


def _runs(pages: Pages) -> Runs | None:
    data = pages.data
    size = data.element_size()
    x = _RUN_BYTES // size
    sizes, strides = data.shape, data.stride()
    token_run, token = _steps(sizes[1:3], strides[1:3], x)
    channel_run, channel = _steps(sizes[4:], strides[4:], x)
    along_tokens = channel_run < 0
    steps = (
        strides[0] * (sizes[0] > 1),
        strides[3] * (sizes[3] > 1),
        *((token_run, channel) if along_tokens else (token, channel_run)),
    )
    if data.data_ptr() % _RUN_BYTES or any(step % x for step in steps):
        return None
    return Runs(along_tokens, *(step * size for step in steps))


def _scales(scale: Tensor | None) -> Struct | None:
    if scale is None or not scale.numel():
        return None
    axes = zip(scale.stride(), scale.shape, strict=True)
    return scale.data_ptr(), *(stride * (size > 1) for stride, size in axes)


def why_not(params: PagedAttentionParams) -> str | None:
    kernels = _KERNELS.get(hardware(params.out.device).arch)
    if kernels is None:
        return "this call has no native kernel"
    if params.scoring.variant:
        return "a custom variant has no native kernel"
    keys, values = params.keys, params.values
    name, widths = keys.format.name, (keys.channels, values.channels)
    if name in HALF_FORMATS:
        if any(fields and any(fields[1:3]) for fields in map(_scales, (keys.scale, values.scale))):
            return "there is no native kernel for a 16-bit cache with a scale for each token"
    elif name not in kernels.byte_formats:
        return f"there is no native kernel for the {name} format in this call"
    key_runs, value_runs = _runs(keys), _runs(values)
    if not (key_runs and value_runs) or key_runs.along_tokens:
        return f"the caches are not made of aligned runs of {_RUN_BYTES} bytes"
    rows = not value_runs.along_tokens and key_runs[-1] == value_runs[-1] == _RUN_BYTES
    row_widths = kernels.row_widths if name in HALF_FORMATS else kernels.byte_row_widths
    if widths not in (row_widths if rows else kernels.other_widths):
        return f"there is no native kernel for widths of {widths[0]}/{widths[1]} in this cache"
    return None


def describe(params: PagedAttentionParams) -> str:
    splits = "fixed splits" if params.cutting else "splits" if params.split else "no splits"
    return f"paged loop, {splits}"


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _pages(pages: Pages) -> Struct:
    runs = _runs(pages)
    assert runs is not None
    return pages.data.data_ptr(), pages.channels, *runs, _scales(pages.scale)


def _launch(extension: Any, struct: Struct, memo: Memo | None, stream: Struct) -> None:
    """A call may read the memo only behind one that fills it, in the same stream and graph."""
    if memo is not None:
        room = memo.room.data_ptr()
        if memo.suits(extension.paged_tiling((*struct, (room, False)))):
            queue = stream, extension.capture_id(stream)
            extension.paged((*struct, (room, memo.filled_in == queue)), stream)
            memo.filled_in = queue
            return
    extension.paged((*struct, None), stream)


def run(extension: Any, params: PagedAttentionParams) -> None:
    q, query_starts, most, keys, values, table, scoring, split, out, lse, *_ = params
    cutting = params.cutting if params.cutting and params.cutting.most > 1 else None
    ids, starts, lengths = table
    launch = Launch(extension, out)
    target, results = launch.results(out, lse)
    heads, pages = keys.heads, min(len(keys.data), INT32_MAX)
    shape = most, heads, q.shape[2] // heads
    rows = (0, pages, 0, 0) if ids is None else (ids.data_ptr(), ids.shape[1], *ids.stride())
    struct: Struct = (
        (*launch.types(q, out), *shape, scoring.scale, launch.aligned(q)[1], None, *results),
        (vector(scoring.q_scale), None, scoring.cap, vector(scoring.sink), 0),
        (scoring.left, scoring.right, vector(scoring.slopes)),
        FORMATS[keys.format.name],
        _pages(keys),
        _pages(values),
        (rows, _address(starts), _address(lengths), pages, keys.page_size),
        None if query_starts is None else (query_starts.data_ptr(), 0, q.shape[1]),
        params.requests,
        params.base_2,
        cutting,
        min(params.longest, INT32_MAX),
        hardware(out.device).processors,
        timeline.struct(),
    )
    scratch = None
    if split or cutting:
        scratch = lse.new_empty(extension.paged_scratch_bytes((*struct, 0, None)) // 4)
    struct += (_address(scratch),)
    # A call in fixed pieces has more to find out than a memo holds, and may take several launches.
    _launch(extension, struct, params.memo if split else None, launch.stream)
    if target is not out:
        out.copy_(target)
