"""Pins the bytes of every format with vectors worked out from its published description.

A writer and a reader that share a mistake agree with each other, so nothing here is derived from
flash_mla_rocm.formats.
"""

import math
import struct
from typing import NamedTuple

import pytest
import torch

from flash_mla_rocm import (
    KVFormat,
    concat_and_cache_mla,
    dequantize_k_cache,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache_quantization,
    get_mla_metadata,
    quantize_k_cache,
)


class Fp8(NamedTuple):
    suffix: str
    top: float  # the largest number
    codes: dict


# 1 is exponent field 7 (0x38) in e4m3fn, and 8 (0x40) in e4m3fnuz. 448 is 1.75 * 2^8 and 240 is
# 1.875 * 2^7. The least number has code 1 in both.
FN = Fp8("", 448.0, {448: 0x7E, 1: 0x38, -1.5: 0xBC, 0.5: 0x30, 2: 0x40, 3: 0x44})
FNUZ = Fp8("_fnuz", 240.0, {240: 0x7F, 1: 0x40, -1.5: 0xC4, 0.5: 0x38, 2: 0x48, 3: 0x4C})
BF16_1, BF16_MINUS_2_5 = b"\x80\x3f", b"\x20\xc0"
UE8M0_FLOOR = 114  # the least scale, 1e-4, rounds up to 2^-13


class Token(NamedTuple):
    values: dict  # by channel; the others are 0
    data: bytes
    scales: bytes


def row(size, placed, fill=0):
    result = bytearray([fill] * size)
    for offset, content in placed.items():
        content = bytes([content]) if isinstance(content, int) else content
        result[offset : offset + len(content)] = content
    return bytes(result)


def v32_no_rope(fp8):
    """Groups 0 and 2 have the scales 0.75 and 3, which are no powers of two."""
    top, code = fp8.top, fp8.codes
    values = {0: 0.75 * top, 1: 0.75, 127: -1.125, 256: 3.0, 383: 3 * top}
    data = row(512, {0: code[top], 1: code[1], 127: code[-1.5], 256: code[1], 383: code[top]})
    return Token(values, data, struct.pack("<4f", 0.75, 2.0**-126, 3.0, 2.0**-126))


def v32(fp8):
    values, data, scales = v32_no_rope(fp8)
    rope = row(128, {0: BF16_1, 126: BF16_MINUS_2_5})
    return Token(values | {512: 1.0, 575: -2.5}, data, scales + rope)


def powers_of_two(fp8, group, groups):
    """The first group has the scale 2^-1 exactly. The last needs 4 * 8 / 7 or more, so gets 2^3."""
    top, code, last = fp8.top, fp8.codes, group * (groups - 1)
    values = {
        0: top / 2,
        group - 1: -0.75,
        last: 8.0,
        last + group - 1: 2048 if fp8 is FN else 1024,
    }
    high = 0x78  # 256 in e4m3fn, 128 in e4m3fnuz
    data = {0: code[top], group - 1: code[-1.5], last: code[1], last + group - 1: high}
    scales = row(groups, {0: 126, groups - 1: 130}, fill=UE8M0_FLOOR)
    return Token(values, row(group * groups, data), scales)


def v4(fp8):
    values, data, scales = powers_of_two(fp8, 64, 7)
    rope = row(128, {0: BF16_1, 126: BF16_MINUS_2_5})
    return Token(values | {448: 1.0, 511: -2.5}, data + rope, scales + b"\0")


def v41(fp8):
    return powers_of_two(fp8, 32, 16)


def nibbles(fp8, scale_bytes):
    """Groups 0, 1 and 30 have the scales 0.5, 3 and 2. Group 0 holds every magnitude."""
    values = dict(enumerate([0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3]))
    values |= {16: -18.0, 17: 3.0, 494: 1.0, 495: -12.0}
    data = row(256, {0: b"\x10\x32\x54\x76", 8: 0x2F, 247: 0xF1})
    scales = dict(zip(scale_bytes, (fp8.codes[each] for each in (0.5, 3, 2)), strict=True))
    return Token(values, data, row(32, scales, fill=1))


def v41_fp4(fp8):
    return nibbles(fp8, (0, 1, 30))


def nvfp4(fp8):
    values, data, scales = nibbles(fp8, (0, 8, 23))  # group s at 8 * (s % 4) + s // 4
    rope = row(64, {0: fp8.codes[1], 63: fp8.codes[-1.5]})
    return Token(values | {512: 1.0, 575: -1.5}, data + rope, scales)


# name: the token, its channels, its bytes, and whether pages are split
VECTORS = {
    "v32": (v32, 576, 656, False),
    "v32_no_rope": (v32_no_rope, 512, 528, False),
    "v4": (v4, 512, 584, True),
    "v41": (v41, 512, 528, False),
    "v41_split": (v41, 512, 528, True),
    "v41_fp4": (v41_fp4, 512, 288, False),
    "v41_fp4_split": (v41_fp4, 512, 288, True),
    "nvfp4": (nvfp4, 576, 352, False),
}
PAGE_SIZE, PLACE, UNWRITTEN = 3, 1, 0xA5


class Page(NamedTuple):
    """A page whose middle token is the vector."""

    name: str
    values: torch.Tensor  # [d]
    stored: torch.Tensor  # [1, PAGE_SIZE, 1, bytes]


@pytest.fixture(
    params=[(name, fp8) for name in VECTORS for fp8 in (FN, FNUZ)], ids=lambda p: p[0] + p[1].suffix
)
def page(request):
    name, fp8 = request.param
    make, d, width, split = VECTORS[name]
    token = make(fp8)
    assert len(token.data) + len(token.scales) == width
    if split:
        scales_at = PAGE_SIZE * len(token.data) + PLACE * len(token.scales)
        placed = {PLACE * len(token.data): token.data, scales_at: token.scales}
    else:
        placed = {PLACE * width: token.data + token.scales}
    stored = torch.tensor(list(row(PAGE_SIZE * width, placed, UNWRITTEN)), dtype=torch.uint8)
    values = torch.zeros(d, dtype=torch.bfloat16)
    for channel, value in token.values.items():
        values[channel] = value
        assert values[channel].item() == value
    return Page(name + fp8.suffix, values, stored.view(1, PAGE_SIZE, 1, width))


def test_every_format_has_a_vector():
    names = {name + fp8.suffix for name in VECTORS for fp8 in (FN, FNUZ)}
    assert {each.value for each in KVFormat} == names
    assert all(each.name == each.value.upper() for each in KVFormat)


def test_writing_gives_the_bytes(backend, page):
    cache = torch.full_like(page.stored, UNWRITTEN, device=backend.device)
    kv_c, k_pe = page.values[None].to(backend.device).tensor_split([-64], dim=1)
    slots = torch.tensor([PLACE], device=backend.device)
    concat_and_cache_mla(kv_c, k_pe, cache, slots, page.name, None)
    assert cache.flatten().tolist() == page.stored.flatten().tolist()


def test_quantizing_gives_the_bytes(backend, page):
    source = page.values.to(backend.device).expand(1, PAGE_SIZE, 1, -1)
    packed = quantize_k_cache(source, page.name).cpu()
    written = page.stored != UNWRITTEN
    assert packed[written].tolist() == page.stored[written].tolist()


def test_dequantizing_gives_the_values(backend, page):
    values = dequantize_k_cache(page.stored.to(backend.device), page.name)
    assert values[0, PLACE, 0].tolist() == page.values.tolist()


def test_attention_reads_the_values(portable_backend, page):
    """A query's only key is its output, and q = 1 scores the sum of all channels."""
    device = portable_backend.device
    q = torch.ones(1, 1, len(page.values), dtype=torch.bfloat16, device=device)
    indices = torch.full((1, 1, 1), PLACE, dtype=torch.int32, device=device)
    out, score, _ = flash_mla_sparse_fwd(
        q, page.stored.to(device), indices, 1.0, kv_format=page.name
    )
    assert out.flatten().tolist() == page.values[:512].tolist()
    assert score.item() == pytest.approx(page.values.double().sum().item(), rel=1e-6)


# With a scale of 2, as (value, byte, what it reads back as). Each has a tie and both overflows.
PLAIN = {
    "fp8_e4m3": [
        (2, 0x38, 2),
        (-3, 0xBC, -3),
        (2.125, 0x38, 2),
        (2.375, 0x3A, 2.5),
        (2**-8, 0x01, 2**-8),
        (1e4, 0x7E, 896),
        (-math.inf, 0xFE, -896),
    ],
    "fp8_e4m3fnuz": [
        (2, 0x40, 2),
        (1, 0x38, 1),
        (2.375, 0x42, 2.5),
        (2**-9, 0x01, 2**-9),
        (-1e-9, 0x00, 0),
        (1e4, 0x7F, 480),
        (-math.inf, 0xFF, -480),
    ],
    "fp8_e5m2": [
        (2, 0x3C, 2),
        (-3, 0xBE, -3),
        (2.25, 0x3C, 2),
        (2.75, 0x3E, 3),
        (2**-15, 0x01, 2**-15),
        (1e6, 0x7B, 114688),
        (-math.inf, 0xFB, -114688),
    ],
    "int8": [
        (2, 0x01, 2),
        (-6, 0xFD, -6),
        (5, 0x02, 4),
        (7, 0x04, 8),
        (1e4, 0x7F, 254),
        (-math.inf, 0x80, -256),
        (math.nan, 0x00, 0),
    ],
}


def read_plain(stored, name, scale):
    """The first 512 channels of one token of bytes, through attention."""
    device = stored.device
    q = torch.zeros(1, 1, 1, 576, dtype=torch.bfloat16, device=device)
    lengths = torch.ones(1, dtype=torch.int32, device=device)
    out, _ = flash_mla_with_kvcache_quantization(
        q,
        stored,
        (lengths - 1)[None],
        lengths,
        512,
        *get_mla_metadata(),
        k_scale=scale,
        kv_cache_dtype=name,
    )
    return out.flatten()


def plain_token(entries, dtype, device):
    return torch.tensor([*entries, *[0] * (576 - len(entries))], dtype=dtype, device=device)


@pytest.mark.parametrize("name", PLAIN)
def test_writing_an_unpacked_8_bit_token(backend, name):
    values, codes, _ = zip(*PLAIN[name], strict=True)
    kv_c, k_pe = plain_token(values, torch.bfloat16, backend.device)[None].split([512, 64], dim=1)
    cache = torch.full((1, 1, 576), UNWRITTEN, dtype=torch.uint8, device=backend.device)
    concat_and_cache_mla(kv_c, k_pe, cache, torch.tensor([0], device=backend.device), name, 2.0)
    assert cache.flatten().tolist() == plain_token(codes, torch.uint8, "cpu").tolist()


@pytest.mark.parametrize("name", PLAIN)
def test_reading_an_unpacked_8_bit_token(portable_backend, name):
    _, codes, values = zip(*PLAIN[name], strict=True)
    stored = plain_token(codes, torch.uint8, portable_backend.device).view(1, 1, 576)
    assert read_plain(stored, name, 2.0)[: len(values)].tolist() == list(values)


@pytest.mark.parametrize(
    ("dtype", "stored"), [(torch.bfloat16, "803f20c0"), (torch.float16, "003c00c1")], ids=str
)
def test_writing_a_16_bit_token(backend, dtype, stored):
    source = torch.tensor([[1.0, -2.5]], dtype=dtype, device=backend.device)
    cache = source.new_zeros((1, 1, 2))
    slots = torch.tensor([0], device=backend.device)
    concat_and_cache_mla(source[:, :1], source[:, 1:], cache, slots, "auto", None)
    assert bytes(cache.view(torch.uint8).flatten().tolist()).hex() == stored


@pytest.mark.parametrize(
    ("name", "expected"),
    [("v32", [1, 0, math.nan, math.nan]), ("v32_fnuz", [0.5, math.nan, 240, -240])],
)
def test_the_declared_encoding_decides(backend, name, expected):
    token = row(656, {0: b"\x38\x80\x7f\xff", 512: struct.pack("<4f", 1, 1, 1, 1)})
    stored = torch.tensor(list(token), dtype=torch.uint8, device=backend.device)
    values = dequantize_k_cache(stored.view(1, 1, 1, 656), name).flatten()[:4].float().cpu()
    torch.testing.assert_close(values, torch.tensor(expected), rtol=0, atol=0, equal_nan=True)


def test_e2m1_ties_go_to_the_even_code(backend):
    source = torch.zeros(1, 1, 1, 512, dtype=torch.bfloat16)
    source[..., :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 6])
    packed = quantize_k_cache(source.to(backend.device), "v41_fp4").flatten()
    assert bytes(packed[:4].tolist()) == b"\x20\x42\x64\x7e"
    assert packed[256] == FN.codes[1]


@pytest.mark.parametrize(
    ("name", "page_bytes"),
    [("v4", 2304), ("v41_split", 2048), ("v41_fp4_split", 1024), ("v41", 1584)],
)
def test_split_pages_are_padded(name, page_bytes):
    assert quantize_k_cache(torch.zeros(2, 3, 1, 512), name).stride(0) == page_bytes
