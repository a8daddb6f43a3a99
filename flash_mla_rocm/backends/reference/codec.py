"""Turns the bytes of any format into float32 tokens, and back."""

import math
from itertools import pairwise

import torch
from einops import rearrange, repeat
from torch import Tensor

from ...formats import E2M1, E2M1_MAGNITUDES, INT8, UE8M0, Cache, Number, Packed, Plain, Run

_E2M1_VALUES = (*E2M1_MAGNITUDES, *(-magnitude for magnitude in E2M1_MAGNITUDES))
_UE8M0_VALUES = (*(2.0 ** (code - 127) for code in range(255)), math.nan)

Where = tuple[Tensor, ...]  # indices into the leading axes of a cache: pages, places, perhaps heads


def read_tokens(cache: Cache, where: Where) -> Tensor:
    """The float32 values of `cache.data[where]`. Nothing else is read."""
    data, format = cache
    if isinstance(format, Plain):
        return _decode(format.number, data[where])

    data_rows, scale_rows = _rows(data, format)
    rows = data_rows[where]
    scales = _read_run(format.scales, scale_rows[where] if format.split else rows)
    scales = scales[..., _scale_places(format)]
    body = _read_run(format.body, rows) * repeat(scales, "... n -> ... (n g)", g=format.group)
    return torch.cat([body, _read_run(format.rope, rows)], dim=-1) if format.rope else body


def write_tokens(cache: Cache, where: Where, values: Tensor) -> None:
    """Stores `values [..., channels]` at `cache.data[where]`."""
    data, format = cache
    if isinstance(format, Plain):
        half = format.number.bits == 16
        data[where] = values.to(data.dtype) if half else _encode(format.number, values.float())
        return

    values = values.float()
    groups = rearrange(values[..., : format.body.size], "... (n g) -> ... n g", g=format.group)
    # By a tensor, since torch may turn division by a number into an inexact multiplication.
    wanted = groups.abs().amax(-1) / values.new_full((1,), format.body.number.largest)
    number = format.scales.number
    scales = _decode(number, _encode(number, wanted.clamp(min=format.least_scale)))
    in_place = torch.empty_like(scales)
    in_place[..., _scale_places(format)] = scales

    token = data.new_zeros((*values.shape[:-1], format.token_bytes))
    cut = format.data_row_bytes
    _write_run(format.body, token, (groups / scales[..., None]).flatten(-2))
    _write_run(format.scales, token[..., cut:] if format.split else token, in_place)
    if format.rope:
        _write_run(format.rope, token, values[..., format.body.size :])
    data_rows, scale_rows = _rows(data, format)
    data_rows[where] = token[..., :cut]
    if format.split:
        scale_rows[where] = token[..., cut:]


def _scale_places(format: Packed) -> list[int]:
    return [format.scale_place(group) for group in range(format.scales.size)]


def _rows(data: Tensor, format: Packed) -> tuple[Tensor, Tensor]:
    """Views `[pages, page_size, heads, bytes]` of the rows that hold the data and the scales."""
    if not format.split:
        return data, data
    pages, page_size, _, width = data.shape
    whole = data.view(pages, page_size * width)
    data_rows, scale_rows = whole.tensor_split([page_size * format.data_row_bytes], dim=1)
    return data_rows.unflatten(1, (page_size, 1, -1)), scale_rows.unflatten(1, (page_size, 1, -1))


def _read_run(run: Run, rows: Tensor) -> Tensor:
    return _decode(run.number, rows[..., run.offset : run.end].contiguous())


def _write_run(run: Run, rows: Tensor, values: Tensor) -> None:
    rows[..., run.offset : run.end] = _encode(run.number, values)


def _decode(number: Number, stored: Tensor) -> Tensor:
    if number.dtype is not None:
        return stored.view(number.dtype).float()
    if number is E2M1:
        stored = torch.stack([stored & 15, stored >> 4], dim=-1).flatten(-2)
    table = _E2M1_VALUES if number is E2M1 else _UE8M0_VALUES
    return stored.new_tensor(table, dtype=torch.float32)[stored.int()]


def _encode(number: Number, values: Tensor) -> Tensor:
    """The bytes of float32 `values`. Numbers of up to 8 bits saturate."""
    if number is E2M1:
        return _encode_e2m1(values)
    if number is UE8M0:
        fraction, exponent = torch.frexp(values)  # the fraction is in [0.5, 1)
        codes = exponent + 127 - (fraction == 0.5).int()
        return codes.masked_fill(~values.isfinite(), 255).to(torch.uint8)
    if number is INT8:
        values = values.nan_to_num(0).round().clamp(-128, 127)
    elif number.bits == 8:
        values = values.clamp(-number.largest, number.largest)
    return values.to(number.dtype).contiguous().view(torch.uint8)


def _encode_e2m1(values: Tensor) -> Tensor:
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for code, (below, above) in enumerate(pairwise(E2M1_MAGNITUDES)):
        middle = (below + above) / 2
        codes += magnitudes >= middle if code % 2 else magnitudes > middle  # ties go to even
    return codes[..., 0::2] | codes[..., 1::2] << 4
