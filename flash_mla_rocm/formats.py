"""How a token is stored. Kernels, writers and docs/formats.md all follow these descriptions."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor


class Number(NamedTuple):
    """An encoding of one number. Writers round to nearest, ties to even."""

    name: str
    bits: int
    largest: float
    dtype: torch.dtype | None  # None where torch cannot convert to and from it


def _float(name: str, dtype: torch.dtype) -> Number:
    return Number(name, torch.finfo(dtype).bits, torch.finfo(dtype).max, dtype)


FLOAT32 = _float("float32", torch.float32)
BF16 = _float("bf16", torch.bfloat16)
FP16 = _float("fp16", torch.float16)
E4M3 = _float("e4m3fn", torch.float8_e4m3fn)  # bias 7, to 448; 0x7F and 0xFF are NaN
E4M3_FNUZ = _float("e4m3fnuz", torch.float8_e4m3fnuz)  # bias 8, to 240; 0x80 is NaN
E5M2 = _float("e5m2", torch.float8_e5m2)  # the high byte of an fp16
INT8 = Number("int8", 8, 127.0, torch.int8)  # writers saturate at -128 and 127
UE8M0 = Number("ue8m0", 8, 2.0**127, None)  # byte e is 2 ** (e - 127); 0xFF is NaN
E2M1 = Number("e2m1", 4, 6.0, None)  # the even channel has the low nibble, whose bit 3 is the sign
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Run(NamedTuple):
    """Consecutive numbers of one encoding in a token's row."""

    number: Number
    size: int  # how many numbers
    offset: int  # in bytes, from the start of the row

    @property
    def end(self) -> int:
        return self.offset + self.size * self.number.bits // 8


@dataclass(frozen=True, eq=False)
class Plain:
    """Every channel is one `number`, in a tensor of any width and strides."""

    name: str
    number: Number


@dataclass(frozen=True, eq=False)
class Packed:
    """A token of fixed size: the channels of `body`, scaled in groups, then those of `rope`.

    A body channel is worth exactly its number times its group's scale, in float32.

    Writers take `max(amax / body.number.largest, least_scale)` in float32 as a group's scale. For
    ue8m0 they round it up; for an FP8 scale they saturate and round it to nearest. Each channel is
    then divided by the stored scale in float32, saturated and rounded. Spare bytes are zeroed.
    """

    name: str
    token_bytes: int
    body: Run
    rope: Run | None  # not scaled
    scales: Run  # if split, its offset is 0: the start of the token's scale row
    least_scale: float
    split: bool = False  # a page holds all its data rows, and then all its scale rows
    page_multiple: int = 1  # the bytes to which `quantize_k_cache` pads a page
    scale_interleave: int = 1  # see `scale_place`

    @property
    def channels(self) -> int:
        return self.body.size + (self.rope.size if self.rope else 0)

    @property
    def group(self) -> int:
        """The channels that share a scale."""
        return self.body.size // self.scales.size

    @property
    def data_row_bytes(self) -> int:
        """From one token's data to the next. Scale rows of a split page take the rest."""
        return (self.rope or self.body).end if self.split else self.token_bytes

    def scale_place(self, group: int) -> int:
        """Which of `scales` belongs to this group of channels."""
        ways = self.scale_interleave
        return group % ways * (self.scales.size // ways) + group // ways


Format = Plain | Packed  # there is one object for each, so `is` compares them

PLAIN_HALF = {torch.bfloat16: Plain("bf16", BF16), torch.float16: Plain("fp16", FP16)}
PLAIN_BYTE = {
    torch.float8_e4m3fn: Plain("fp8_e4m3", E4M3),
    torch.float8_e4m3fnuz: Plain("fp8_e4m3fnuz", E4M3_FNUZ),
    torch.float8_e5m2: Plain("fp8_e5m2", E5M2),
    torch.int8: Plain("int8", INT8),
}


def _split(inline: Packed) -> Packed:
    scales = inline.scales._replace(offset=0)
    return replace(
        inline, name=f"{inline.name}_split", scales=scales, split=True, page_multiple=512
    )


def _packed_formats(fp8: Number, suffix: str) -> list[Packed]:
    assert fp8.dtype is not None
    least_float = torch.finfo(torch.float32).tiny
    least_fp8 = torch.finfo(fp8.dtype).tiny / 8  # the smallest subnormal
    bytes_512, nibbles_512 = Run(fp8, 512, 0), Run(E2M1, 512, 0)
    per_128 = Run(FLOAT32, 4, 512)
    v41 = Packed("v41", 528, bytes_512, None, Run(UE8M0, 16, 512), 1e-4)
    v41_fp4 = Packed("v41_fp4", 288, nibbles_512, None, Run(fp8, 32, 256), least_fp8)
    formats = [
        Packed("v32", 656, bytes_512, Run(BF16, 64, 528), per_128, least_float),
        Packed("v32_no_rope", 528, bytes_512, None, per_128, least_float),
        Packed(
            "v4",
            584,
            body=Run(fp8, 448, 0),
            rope=Run(BF16, 64, 448),
            scales=Run(UE8M0, 7, 0),
            least_scale=1e-4,
            split=True,
            page_multiple=576,
        ),
        v41,
        _split(v41),
        v41_fp4,
        _split(v41_fp4),
        Packed(
            "nvfp4",
            352,
            body=nibbles_512,
            rope=Run(fp8, 64, 256),
            scales=Run(fp8, 32, 320),
            least_scale=least_fp8,
            scale_interleave=4,
        ),
    ]
    return [replace(each, name=each.name + suffix) for each in formats]


PACKED = {
    each.name: each for each in _packed_formats(E4M3, "") + _packed_formats(E4M3_FNUZ, "_fnuz")
}
FORMATS: dict[str, Format] = {
    **{each.name: each for each in (*PLAIN_HALF.values(), *PLAIN_BYTE.values())},
    **PACKED,
}


class KVFormat(str, Enum):
    """The packed cache formats of docs/formats.md. Calls also take the names as strings."""

    V32 = "v32"
    V32_NO_ROPE = "v32_no_rope"
    V4 = "v4"
    V41 = "v41"
    V41_SPLIT = "v41_split"
    V41_FP4 = "v41_fp4"
    V41_FP4_SPLIT = "v41_fp4_split"
    NVFP4 = "nvfp4"
    V32_FNUZ = "v32_fnuz"
    V32_NO_ROPE_FNUZ = "v32_no_rope_fnuz"
    V4_FNUZ = "v4_fnuz"
    V41_FNUZ = "v41_fnuz"
    V41_SPLIT_FNUZ = "v41_split_fnuz"
    V41_FP4_FNUZ = "v41_fp4_fnuz"
    V41_FP4_SPLIT_FNUZ = "v41_fp4_split_fnuz"
    NVFP4_FNUZ = "nvfp4_fnuz"


class Cache(NamedTuple):
    """A paged cache and how to read it. A slot is `page * page_size + place`.

    A 16-bit cache has its own dtype, and every other is uint8. A packed one has a last stride of 1,
    and its address and other strides are multiples of 4. A split one has one head, and pages that
    are contiguous inside: token `t` has its data row at byte `t * data_row_bytes` of its page and
    its scale row at `page_size * data_row_bytes + t * (token_bytes - data_row_bytes)`.
    """

    data: Tensor  # [pages, page_size, h_kv, channels or token_bytes]
    format: Format

    @property
    def channels(self) -> int:
        return self.format.channels if isinstance(self.format, Packed) else self.data.shape[3]

    @property
    def slots(self) -> int:
        return self.data.shape[0] * self.data.shape[1]


class Pages(NamedTuple):
    """The keys or the values of a GQA cache, in any layout: a layout is the strides of `data`.

    Channel `c` of the token at place `t` is `data[page, t // T, t % T, head, c // C, c % C]`. `T`
    and `C` are powers of two, and 1 unless the layout interleaves: AITER's keys have a `C` of 16
    bytes, and its shuffled values a `T` of 16 bytes. An 8-bit `data` is uint8.

    A channel is worth its number times its token's `scale`, in float32. A scale for the whole
    tensor, or for each head, has strides of 0. The scale of an unused slot may be anything.
    """

    data: Tensor  # [pages, page_size / T, T, h_kv, channels / C, C]; there may be no pages
    format: Plain
    scale: Tensor | None = None  # float32 [pages, page_size, h_kv], of any sign; None is 1

    @property
    def page_size(self) -> int:
        return self.data.shape[1] * self.data.shape[2]

    @property
    def heads(self) -> int:
        return self.data.shape[3]

    @property
    def channels(self) -> int:
        return self.data.shape[4] * self.data.shape[5]

    @property
    def slots(self) -> int:
        return self.data.shape[0] * self.page_size
