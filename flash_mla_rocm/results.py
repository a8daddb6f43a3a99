"""The shapes, types and strides of each call's results, for tracing. Sizes may be symbols.

Nothing is checked here: a call's own checks run with the graph.
"""

from typing import Any

import torch
from torch import Tensor

from . import caches
from .caches import BYTE_DTYPES, Declared
from .checks import HALF_DTYPES
from .formats import Cache, Packed
from .tracing import Results


def _float32(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _with_width(q: Tensor, width: int) -> Tensor:
    dtype = q.dtype if q.dtype in HALF_DTYPES else torch.bfloat16
    return q.new_empty((*q.shape[:-1], width), dtype=dtype)


def _decode(call: Any) -> tuple[Tensor, Tensor]:
    q = call.q if hasattr(call, "q") else call.q_nope
    if getattr(call, "indices", None) is None:
        lse = _float32(q, q.shape[0], *q.shape[-2:0:-1])
    else:
        lse = _float32(q, *q.shape[:-1]).mT
    return _with_width(q, call.head_dim_v), lse


def _sparse_prefill(call: Any) -> tuple[Tensor | None, ...]:
    wanted = call.return_log2_lse is not False
    statistics = (_float32(call.q, *call.q.shape[:-1]) if wanted else None for _ in range(2))
    return _with_width(call.q, call.d_v), *statistics


def _varlen(call: Any) -> tuple[Tensor, Tensor]:
    return _with_width(call.q, call.v.shape[-1]), _float32(call.q, *call.q.shape[1::-1]).T


def _batch(call: Any) -> tuple[Tensor, Tensor]:
    q, values = call.q, call.keys if call.values is None else call.values
    out = q.new_empty((*q.shape[:-1], values.shape[-1]), dtype=call.out_dtype)
    return out, _float32(q, *q.shape[:-1])


def _packed_pages(like: Tensor, format: Packed) -> Tensor:
    """Empty `[pages, page_size, 1, bytes]`, with pages that are padded as the format asks."""
    pages, page_size = like.shape[:2]
    width, used = format.token_bytes, page_size * format.token_bytes
    strides = used + -used % format.page_multiple, width, width, 1
    return like.new_empty_strided((pages, page_size, 1, width), strides, dtype=torch.uint8)


def _dequantized(call: Any) -> Tensor:
    declared = Declared("kv_format", call.kv_format, dtypes=BYTE_DTYPES)
    data = caches.paged("packed", call.packed, declared, None)
    channels = Cache(data, caches.format_of("packed", data, declared, None)).channels
    return data.new_empty((*data.shape[:3], channels), dtype=torch.bfloat16)


def _merged(call: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty((x.shape[0], *x.shape[2:])) for x in (call.v, call.s))


DECODE = Results(("out", "lse"), _decode)
AITER_DECODE = Results(
    ("o", "lse"),
    lambda call: (None, _float32(call.q, *call.q.shape[:-1]) if call.return_lse else None),
)
SPARSE_PREFILL = Results(("out", "max_logits", "lse"), _sparse_prefill)
VARLEN = Results(("out", "lse"), _varlen)
BATCH = Results(("out", "lse"), _batch)
PA_FWD = Results(("out_",), lambda call: _with_width(call.Q, call.V.shape[-2]))
PA_FWD_NAIVE = Results(("out",), lambda call: _with_width(call.query, call.value_cache.shape[-2]))
QUANTIZED = Results(
    ("packed",),
    lambda call: _packed_pages(call.k_cache, caches.named_packed("kv_format", call.kv_format)),
)
DEQUANTIZED = Results(("out",), _dequantized)
SLOTS = Results(
    ("slots",), lambda call: call.positions.new_empty(call.positions.shape, dtype=torch.int32)
)
MERGED_PAIR = Results(
    ("out", "lse"), lambda call: tuple(x.new_empty(x.shape) for x in (call.v_a, call.s_a))
)
MERGED = Results(("out", "lse"), _merged)
