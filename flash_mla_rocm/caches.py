"""Checks a cache argument and settles its format. What is ambiguous is an error, never a guess."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import checks, limits
from .device import hardware
from .formats import FORMATS, PACKED, PLAIN_BYTE, PLAIN_HALF, Cache, Format, KVFormat, Packed, Plain

BYTE_DTYPES = (*PLAIN_BYTE, torch.uint8)
ANY_DTYPE = (*checks.HALF_DTYPES, *BYTE_DTYPES)

_AXES = ("pages", "page_size", "h_kv", "width")
_INTEGER_DTYPES = (torch.uint8, torch.int8)
_PACKED_VALUE_WIDTH = 512

# Engines' words that leave part of the format to the tensor.
_ANY_HALF, _ANY_FP8, _ANY_PACKED = "auto", "fp8", "fp8_ds_mla"
_WORDS = (_ANY_HALF, _ANY_FP8, _ANY_PACKED, *FORMATS)
_PLAIN = {name: each for name, each in FORMATS.items() if isinstance(each, Plain)}
_PLAIN_WORDS = (_ANY_HALF, _ANY_FP8, *_PLAIN)
_ALIASES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "fp8_e4m3fn": "fp8_e4m3",
    "nvfp4_ds_mla": "nvfp4",
}


class Declared(NamedTuple):
    """What a call says about a cache, besides the tensor."""

    option: str | None  # the argument that can name the format, if the call has one
    value: object = None  # what the caller passed for it
    integers: str | None = None  # "fp8" or "int8": what unpacked bytes are if `value` is None
    dtypes: tuple[torch.dtype, ...] = ANY_DTYPE


def paged(name: str, value: object, declared: Declared, device: torch.device | None) -> Tensor:
    """The tensor of a cache argument, with its head axis."""
    if isinstance(value, Tensor) and value.ndim == 3:
        value = value.unsqueeze(2)
    data = checks.tensor(name, value, _AXES, declared.dtypes, device)
    checks.no_gradient(name, data)
    return data


def attended(
    name: str, value: object, declared: Declared, q: Tensor, d: int, d_v: tuple[str, int]
) -> Cache:
    """The cache to which `q [..., h_q, channels]`, of `d` channels in all, attends.

    `d_v` is the call's name for the width of a value, and that width.
    """
    dtype = q.dtype
    if dtype in PLAIN_BYTE and not declared.integers:
        declared = declared._replace(integers=_ANY_FP8)
    data = paged(name, value, declared, q.device)
    pages, page_size, h_kv, width = data.shape
    limits.SLOTS.check(name, pages * page_size)
    h_q = q.shape[-2]
    if h_kv < 1 or h_q % h_kv:
        raise ValueError(f"{name}'s heads must divide the {h_q} query heads, got {h_kv}")
    half = PLAIN_HALF.get(data.dtype)
    if half and data.dtype is not dtype:
        raise TypeError(f"{name} must have the query's dtype {dtype}, got {data.dtype}")
    if half and width == d and page_size and declared.value is None:
        return Cache(data, half)  # the usual call, whose time on the host counts

    cache = described(name, data, declared, d)
    format = cache.format
    if dtype in PLAIN_BYTE and format is not PLAIN_BYTE[dtype]:
        raise TypeError(f"{name} must hold {dtype} like the query, but is read as {format.name}")
    if isinstance(format, Packed) and d_v[1] != _PACKED_VALUE_WIDTH:
        raise ValueError(
            f"{d_v[0]} must be {_PACKED_VALUE_WIDTH}, since {name} is packed as {format.name}, "
            f"got {d_v[1]}"
        )
    return cache


def one_head(name: str, data: Tensor) -> None:
    if data.shape[2] != 1:
        raise ValueError(f"{name} must have 1 head, got shape {list(data.shape)}")


def described(name: str, data: Tensor, declared: Declared, channels: int | None) -> Cache:
    """Pairs `data` with its format. `channels` is None where only a packed format will do."""
    _, page_size, _, width = data.shape
    if page_size < 1:
        raise ValueError(f"{name} must have at least 1 token in a page, got 0")
    format = format_of(name, data, declared, channels)
    data = _as_stored(data)
    if isinstance(format, Packed):
        _check_packed(name, data, format, channels)
    elif width != channels:
        raise ValueError(f"{name} must have {channels} channels of {format.name}, got {width}")
    return Cache(data, format)


def format_of(name: str, data: Tensor, declared: Declared, channels: int | None) -> Format:
    word = None if declared.value is None else _word(declared)
    if data.dtype in PLAIN_HALF:
        return _plain_format(name, data, declared, word)
    if word in PACKED:
        return PACKED[word]
    if word == _ANY_PACKED or (word is None and data.shape[3] != channels):
        return _inferred_packed(name, data, declared, channels)
    return _plain_format(name, data, declared, word)


def unpacked(name: str, data: Tensor, declared: Declared) -> tuple[Tensor, Plain]:
    """`described` for keys or values of any shape, which cannot be packed."""
    word = None if declared.value is None else _word(declared, _PLAIN_WORDS)
    return _as_stored(data), _plain_format(name, data, declared, word)


def _as_stored(data: Tensor) -> Tensor:
    return data.view(torch.uint8) if data.dtype in PLAIN_BYTE else data


def named_packed(option: str, value: object) -> Packed:
    """The packed format that an argument names."""
    word = _word(Declared(option, value))
    if word not in PACKED:
        raise ValueError(f"{option} must be one of {', '.join(PACKED)}, got {value!r}")
    return PACKED[word]


def _word(declared: Declared, words: tuple[str, ...] = _WORDS) -> str:
    option, value = declared.option, declared.value
    if not isinstance(value, str):
        raise TypeError(f"{option} must be a KVFormat or a string, got {type(value).__name__}")
    word = value.value if isinstance(value, KVFormat) else value.lower()
    word = _ALIASES.get(word, word)
    if word not in words:
        raise ValueError(f"{option} must be one of {', '.join(words)}, got {value!r}")
    return word


def _contradiction(name: str, data: Tensor, declared: Declared) -> ValueError:
    return ValueError(
        f"{declared.option}={declared.value!r} contradicts the dtype of {name}, {data.dtype}"
    )


def _plain_format(name: str, data: Tensor, declared: Declared, word: str | None) -> Plain:
    if half := PLAIN_HALF.get(data.dtype):
        if word not in (None, _ANY_HALF, half.name):
            raise _contradiction(name, data, declared)
        return half
    if word == _ANY_HALF or FORMATS.get(word or "") in PLAIN_HALF.values():
        raise _contradiction(name, data, declared)

    if data.dtype not in _INTEGER_DTYPES:
        format = PLAIN_BYTE[data.dtype]
        if word not in (None, _ANY_FP8, format.name):
            raise _contradiction(name, data, declared)
        return format

    word = word or declared.integers
    if word is None:
        names = ", ".join(each.name for each in PLAIN_BYTE.values())
        raise TypeError(
            f"{name} has dtype {data.dtype}, which does not say how it is encoded: "
            f"pass {declared.option} as one of {names}"
        )
    if word != _ANY_FP8:
        return _PLAIN[word]
    if _writes_either_fp8(data):
        remedy = f", or pass {declared.option} as fp8_e4m3 or fp8_e4m3fnuz" * bool(declared.option)
        raise ValueError(
            f"{name} may hold e4m3fn or e4m3fnuz on gfx942: view it as one of those dtypes{remedy}"
        )
    return PLAIN_BYTE[torch.float8_e4m3fn]


def _writes_either_fp8(data: Tensor) -> bool:
    return hardware(data.device).arch == "gfx942"


def _inferred_packed(name: str, data: Tensor, declared: Declared, channels: int | None) -> Packed:
    width = data.shape[3]
    sized = [each for each in PACKED.values() if each.token_bytes == width]
    names = [each.name for each in sized if channels in (None, each.channels)]
    if not names:
        # Bytes that nothing declares are more likely a cache of the wrong dtype.
        undeclared = data.dtype in _INTEGER_DTYPES and not (declared.integers or declared.value)
        error = TypeError if undeclared and channels and not sized else ValueError
        wanted = f" for {channels} channels" if channels else ""
        if sized:
            wanted += f": {sized[0].name} has that size, but needs {sized[0].channels} channels"
        raise error(
            f"{name} has {width} bytes a token (dtype {data.dtype}), "
            f"which fits no packed format{wanted}"
        )

    doubt = ""
    if _writes_either_fp8(data):
        doubt = ", and may hold e4m3fn or e4m3fnuz on gfx942"
    elif data.dtype not in (*_INTEGER_DTYPES, torch.float8_e4m3fn):
        doubt = f", which would mean e4m3fn, but has dtype {data.dtype}"
    else:
        names = [each for each in names if not each.endswith("_fnuz")]
    if len(names) > 1:
        remedy = f"pass {declared.option} as" if declared.option else "this call cannot choose"
        raise ValueError(
            f"{name} has {width} bytes a token{doubt}: {remedy} one of {', '.join(names)}"
        )
    return PACKED[names[0]]


def _check_packed(name: str, data: Tensor, format: Packed, channels: int | None) -> None:
    pages, page_size, heads, width = data.shape
    if width != format.token_bytes:
        raise ValueError(
            f"{name} must have {format.token_bytes} bytes a token for {format.name}, got {width}"
        )
    if channels not in (None, format.channels):
        raise ValueError(
            f"{name} is packed as {format.name}, of {format.channels} channels, "
            f"but the call has {channels}"
        )
    if format.split:
        one_head(name, data)
    if not pages or not heads:
        return

    page_stride, token_stride, head_stride, byte_stride = data.stride()
    if byte_stride != 1 or (format.split and page_size > 1 and token_stride != width):
        unit = "pages" if format.split else "tokens"
        raise ValueError(
            f"{name} must have contiguous {unit} for {format.name}, "
            f"got strides {list(data.stride())}"
        )
    steps = page_stride * (pages > 1) | token_stride * (page_size > 1) | head_stride * (heads > 1)
    if (data.data_ptr() | steps) % 4:
        raise ValueError(
            f"{name} must have its tokens aligned to 4 bytes for {format.name}, got storage "
            f"offset {data.storage_offset()} and strides {list(data.stride())}"
        )
