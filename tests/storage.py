"""The ways a token is stored, written and read with no code of the library's."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
BYTES = {
    "e4m3fn": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
}
_WIDE = HALVES | {"float32": torch.float32}
_LARGEST = {"e4m3fn": 448, "e4m3fnuz": 240, "e5m2": 57344, "int8": 127, "e2m1": 6}
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


class Packing(NamedTuple):
    d: int
    scaled: int  # leading channels, which have a scale for each group; the rest are RoPE
    group: int
    numbers: str
    scales: str
    rope: str | None = None
    split_pages: int = 0  # if a page's scale rows follow its data rows, its stride's multiple
    scales_before_rope: bool = False
    spare: int = 0  # bytes after the scales
    scale_order: tuple[int, ...] | None = None  # the group of each stored scale

    def sizes(self):
        """The bytes of a token's parts, in their order."""
        counts = {"numbers": self.scaled, "rope": self.d - self.scaled}
        counts["scales"] = self.scaled // self.group
        order = ("scales", "rope") if self.scales_before_rope else ("rope", "scales")
        sizes = {part: _bytes(getattr(self, part), counts[part]) for part in ("numbers", *order)}
        return sizes | {"spare": self.spare}

    def in_fnuz(self):
        parts = (part for part in self._fields if getattr(self, part) == "e4m3fn")
        return self._replace(**dict.fromkeys(parts, "e4m3fnuz"))


_NVFP4_ORDER = tuple(sorted(range(32), key=lambda group: 8 * (group % 4) + group // 4))
PACKED = {
    "v32": Packing(576, 512, 128, "e4m3fn", "float32", "bf16", scales_before_rope=True),
    "v32_no_rope": Packing(512, 512, 128, "e4m3fn", "float32"),
    "v4": Packing(512, 448, 64, "e4m3fn", "ue8m0", "bf16", split_pages=576, spare=1),
    "v41": Packing(512, 512, 32, "e4m3fn", "ue8m0"),
    "v41_split": Packing(512, 512, 32, "e4m3fn", "ue8m0", split_pages=512),
    "v41_fp4": Packing(512, 512, 16, "e2m1", "e4m3fn"),
    "v41_fp4_split": Packing(512, 512, 16, "e2m1", "e4m3fn", split_pages=256),
    "nvfp4": Packing(576, 512, 16, "e2m1", "e4m3fn", "e4m3fn", scale_order=_NVFP4_ORDER),
}
PACKED |= {f"{name}_fnuz": packing.in_fnuz() for name, packing in PACKED.items()}


@dataclass(repr=False, eq=False)
class Stored:
    data: torch.Tensor  # [pages, page_size, h_kv, width]
    format: str

    def values(self):
        """Float64 `[pages, page_size, h_kv, d]`, before any scale of the whole tensor."""
        if self.format in PACKED:
            return _unpack(self.data.view(torch.uint8), PACKED[self.format])
        return decode(self.data.view(torch.uint8), self.format)

    def changed(self, change, **options):
        """A new cache of this format that holds `change(values)`."""
        return store(change(self.values()), self.format, **options)

    @property
    def slots(self):
        return self.data.shape[0] * self.data.shape[1]


def store(values, name, *, exact=False):
    """Quantises `[pages, page_size, h_kv, d]`. NaN stays NaN, in the scales too, where it can.

    `exact` makes scales powers of two, which keeps small integers as they are.
    """
    if name in PACKED:
        return Stored(_pack(values.float(), PACKED[name], exact), name)
    return Stored(encode(values, name).view((HALVES | BYTES)[name]), name)


def with_page_stride(data, stride):
    """A copy whose pages start `stride` elements apart, with NaN codes between them."""
    pool = data.new_empty(len(data), stride)
    pool.view(torch.uint8).fill_(0xFF)
    return pool[:, : math.prod(data.shape[1:])].view(data.shape).copy_(data)


def encode(values, kind):
    """The nearest numbers of a kind, as bytes."""
    if kind == "ue8m0":
        return (values.log2().round() + 127).nan_to_num(255).to(torch.uint8)
    if kind == "e2m1":
        edges = values.new_tensor(_E2M1).unfold(0, 2, 1).mean(1)
        codes = torch.bucketize(values.nan_to_num(6).abs(), edges) + 8 * (values < 0)
        return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    if kind in BYTES:
        values = values.float().clamp(-_LARGEST[kind], _LARGEST[kind])
    if kind == "int8":
        values = values.round().nan_to_num(127)
    return values.to((_WIDE | BYTES)[kind]).contiguous().view(torch.uint8)


def decode(data, kind):
    """Bytes as float64."""
    if kind in _WIDE:
        return data.contiguous().view(_WIDE[kind]).double()
    if kind == "e2m1":
        data = torch.stack([data % 16, data // 16], -1).flatten(-2)
    return torch.tensor(_codes(kind), dtype=torch.float64, device=data.device)[data.int()]


@cache
def _codes(kind):
    """What each code stands for."""
    if kind == "e2m1":
        return _E2M1 + [-value for value in _E2M1]
    if kind == "ue8m0":
        return [2.0 ** (code - 127) for code in range(255)] + [math.nan]
    if kind == "int8":
        return [*range(128), *range(-128, 0)]
    steps, bias = {"e4m3fn": (8, 7), "e4m3fnuz": (8, 8), "e5m2": (4, 15)}[kind]
    positive = [
        (bool(exponent) + fraction / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent, fraction in (divmod(code, steps) for code in range(128))
    ]
    if kind == "e4m3fn":
        positive[127] = math.nan
    if kind == "e5m2":
        positive[124:] = [math.inf, math.nan, math.nan, math.nan]
    negative = [-value for value in positive]
    if kind == "e4m3fnuz":
        negative[0] = math.nan
    return positive + negative


def _bytes(kind, count):
    return count // 2 if kind == "e2m1" else count * (_WIDE[kind].itemsize if kind in _WIDE else 1)


def _pack(values, packing, exact):
    groups = values[..., : packing.scaled].unflatten(-1, (-1, packing.group))
    scales = groups.abs().amax(-1) / _LARGEST[packing.numbers]
    if exact or packing.scales == "ue8m0":
        scales = scales.masked_fill(scales == 0, 1).log2().ceil().exp2()
    scales = decode(encode(scales, packing.scales), packing.scales).float()
    numbers = groups / scales.masked_fill(scales == 0, 1)[..., None]
    if packing.scale_order:
        scales = scales[..., list(packing.scale_order)]
    parts = {
        "numbers": encode(numbers.flatten(-2), packing.numbers),
        "scales": encode(scales, packing.scales),
        "spare": values.new_full((*values.shape[:3], packing.spare), 0xFF, dtype=torch.uint8),
    }
    if packing.rope:
        parts["rope"] = encode(values[..., packing.scaled :], packing.rope)
    rows = torch.cat([parts[part] for part in packing.sizes() if part in parts], -1)
    if not packing.split_pages:
        return rows
    pages = torch.cat([part.flatten(1) for part in rows.split(_row_bytes(packing), -1)], 1)
    stride = math.ceil(pages.shape[1] / packing.split_pages) * packing.split_pages
    return with_page_stride(pages.view(rows.shape), stride)


def _unpack(rows, packing):
    if packing.split_pages:
        tokens, widths = rows.shape[1] * rows.shape[2], _row_bytes(packing)
        blocks = rows.flatten(1).split([tokens * width for width in widths], 1)
        pairs = zip(blocks, widths, strict=True)
        rows = torch.cat([block.reshape(*rows.shape[:3], width) for block, width in pairs], -1)
    sizes = packing.sizes()
    parts = dict(zip(sizes, rows.split(list(sizes.values()), -1), strict=True))
    scales = decode(parts["scales"], packing.scales)
    if packing.scale_order:
        scales = scales[..., [packing.scale_order.index(i) for i in range(scales.shape[-1])]]
    numbers = decode(parts["numbers"], packing.numbers).unflatten(-1, (-1, packing.group))
    values = numbers.mul_(scales[..., None]).flatten(-2)
    return torch.cat([values, decode(parts["rope"], packing.rope)], -1) if packing.rope else values


def _row_bytes(packing):
    """Of a token's data row and its scale row, in a split page."""
    sizes = packing.sizes()
    return [sizes["numbers"] + sizes["rope"], sizes["scales"] + sizes["spare"]]
