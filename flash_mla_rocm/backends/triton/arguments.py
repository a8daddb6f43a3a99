"""What all launches share: a launch itself, and tensors as kernel arguments.

Triton 3.6 loses the constants of a tuple argument that is nested in another or assigned to a new
name, so the tuples are flat and kernels only pass them on. It also specialises on every integer in
a tuple (1, or a multiple of 16), so sizes that vary from call to call are passed on their own.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from ...checks import INT32_MAX
from ...formats import E4M3, Cache, Format, Number, Packed
from .storage import Stored
from .tiles import widens_fp8


class Launch(NamedTuple):
    kernel: Any
    programs: int  # always on the first axis of the grid, which alone holds more than 65,535
    arguments: tuple[Any, ...]
    warps: int = 4
    stages: int = 1
    overlaps: bool = False  # see overlap.py

    def options(self) -> dict[str, int]:
        early = {"launch_pdl": True} if self.overlaps else {}  # only NVIDIA's Triton knows it
        return {"num_warps": self.warps, "num_stages": self.stages, **early}

    def start(self) -> None:
        self.kernel[(self.programs,)](*self.arguments, **self.options())


def optional(vector: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """The pointer and stride for `storage.load_optional`. `stand_in` only lends its type."""
    if vector is None:
        return stand_in, -1
    return vector, int(vector.numel() > 1)


def strides(tensor: Tensor) -> list[int]:
    """With 0 for an axis of one element, whose stride may be anything and so would specialise."""
    return [
        step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]


def stored(cache: Cache, arch: str = "") -> Stored:
    """With an `arch`, it is only for reading there."""
    data, form = cache
    _, page_size, h_kv, width = data.shape
    page_stride, token_stride, head_stride, channel_stride = data.stride()
    usual_stride, scales_offset = h_kv * width, 0
    if isinstance(form, Packed):
        scales_offset = page_size * form.data_row_bytes if form.split else form.scales.offset
        if form.split:
            token_stride = usual_stride = form.data_row_bytes
    # With the usual stride as a constant, a thread needs no registers for each token's address.
    usual = token_stride == usual_stride or page_size == 1
    return Stored(
        data,
        page_stride,
        tl.constexpr(usual_stride) if usual else token_stride,
        head_stride if h_kv > 1 else 0,
        channel_stride,
        scales_offset,
        *_layout(form, width, arch),
    )


def code_of(number: Number, arch: str) -> str:
    return "float8e4nv" if number is E4M3 and widens_fp8(arch) else number.name


@lru_cache(maxsize=256)
def _layout(form: Format, width: int, arch: str) -> tuple[tl.constexpr, ...]:
    """The fields of `Stored` from `scales_stride` on."""
    fields: tuple[int | str, ...]
    if isinstance(form, Packed):
        body, rope = form.body, form.rope
        fields = (
            form.token_bytes - form.data_row_bytes,
            *(code_of(body.number, arch), body.size),
            *(form.group, form.scales.number.name, form.scale_interleave),
            *((rope.number.name, rope.size, rope.offset) if rope else ("", 0, 0)),
            body.size,
        )
    else:
        widened = INT32_MAX if form.number.bits == 8 else 0
        fields = (0, code_of(form.number, arch), width, 0, "", 1, "", 0, 0, widened)
    return tuple(map(tl.constexpr, fields))
