"""One small call of each public function, and more where a format has a kernel of its own."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

import flash_mla_rocm as mla

from .layer import LATENT, PAGE_SIZE, ROPE, SCALE

LENGTHS = (700, 0, 65, 333)  # the first is split between processors, and the second is padding
_BATCH, _COLUMNS = len(LENGTHS), -(-max(LENGTHS) // PAGE_SIZE)
_PAGES = _BATCH * _COLUMNS
_WIDTH = LATENT + ROPE
_HEADS, _KV_HEADS, _HEAD_WIDTH = 16, 2, 128
_BYTE_SCALE = 0.043  # neither 1 nor a power of two
_FP8 = {"e4m3fn": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}


class Sample(NamedTuple):
    function: Callable[..., Any]
    note: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.function.__name__} {self.note}".strip()


def _sample(function: Callable[..., Any], note: str, *arguments: Any, **keywords: Any) -> Sample:
    return Sample(function, note, arguments, keywords)


class Draw:
    """Seeded tensors, which are the same on every device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        self.lengths = self.integers(LENGTHS)
        self.table = self.shuffled(_PAGES).view(_BATCH, _COLUMNS)
        self.scale = torch.tensor([_BYTE_SCALE], device=device)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """8-bit numbers are so once multiplied by `scale`."""
        values = torch.randn(shape, generator=self.generator)
        if dtype.itemsize == 1:
            values = (values / _BYTE_SCALE).clamp(-127, 127)
        return values.to(dtype).to(self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def starts(self, counts: Any) -> Tensor:
        return self.integers(accumulate(counts, initial=0))

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator).to(self.device, torch.int32)

    def slots(self, *shape: int) -> Tensor:
        """Some are -1."""
        drawn = torch.randint(-100, _PAGES * PAGE_SIZE, shape, generator=self.generator)
        return drawn.clamp(min=-1).to(self.device, torch.int32)

    def page_lists(self) -> tuple[Tensor, Tensor]:
        counts = [-(-length // PAGE_SIZE) for length in LENGTHS]
        rows = [row[:count] for row, count in zip(self.table, counts, strict=True)]
        return self.starts(counts), torch.cat(rows)


def _plans(draw: Draw) -> Iterator[Sample]:
    for function in (
        mla.get_mla_metadata,
        mla.get_mla_metadata_dense_fp8,
        mla.get_mla_decoding_metadata,
        mla.get_mla_decoding_metadata_dense_fp8,
    ):
        yield _sample(function, "", draw.lengths, _HEADS, 1)


def _dense(draw: Draw) -> Iterator[Sample]:
    def tensors(
        query: torch.dtype, cache: torch.dtype, heads: int = _HEADS, tokens: int = 1
    ) -> tuple[Any, ...]:
        plan = mla.get_mla_metadata(draw.lengths, tokens * heads, 1)
        q = draw.normal(_BATCH, tokens, heads, _WIDTH, dtype=query)
        pages = draw.normal(_PAGES, PAGE_SIZE, 1, _WIDTH, dtype=cache)
        return q, pages, draw.table, draw.lengths, LATENT, *plan, SCALE, True

    def in_two(q: Tensor, *others: Any) -> tuple[Any, ...]:
        return *q.split([LATENT, ROPE], -1), *others

    bf16, fp16, decode = torch.bfloat16, torch.float16, mla.flash_mla_with_kvcache
    yield _sample(decode, "bf16", *tensors(bf16, bf16))
    yield _sample(decode, "bf16, 128 heads", *tensors(bf16, bf16, heads=128))
    yield _sample(decode, "fp16, 2 queries", *tensors(fp16, fp16, tokens=2))
    yield _sample(mla.flash_mla_with_kvcache_q_nope_pe, "", *in_two(*tensors(bf16, bf16)))
    for name, dtype in _FP8.items():
        arguments = *tensors(dtype, dtype), draw.scale, draw.scale
        yield _sample(mla.flash_mla_with_kvcache_fp8, name, *arguments)
        yield _sample(mla.flash_mla_with_kvcache_fp8_with_cat, name, *in_two(*arguments))
    arguments = *tensors(bf16, torch.int8), draw.scale, "int8"
    yield _sample(mla.flash_mla_with_kvcache_quantization, "int8", *arguments)
    arguments = in_two(*tensors(bf16, torch.float8_e5m2), draw.scale, "fp8_e5m2")
    yield _sample(mla.flash_mla_with_kvcache_quantization_q_nope_pe, "e5m2", *arguments)

    q, cache, *_ = tensors(bf16, bf16)
    lists = draw.starts([1] * _BATCH), *draw.page_lists(), (draw.lengths - 1) % PAGE_SIZE + 1
    out = draw.zeros(_BATCH, _HEADS, LATENT)
    yield _sample(mla.mla_decode_fwd, "", q[:, 0], cache, out, *lists, 1, PAGE_SIZE, 1, SCALE)


def _sparse(draw: Draw) -> Iterator[Sample]:
    sink = draw.normal(_HEADS, dtype=torch.float32)
    for name, width in (("v32", _WIDTH), ("v32_fnuz", _WIDTH), ("v4", LATENT)):
        cache = mla.quantize_k_cache(draw.normal(_PAGES, PAGE_SIZE, 1, width), name)
        q, plan = draw.normal(_BATCH, 1, _HEADS, width), mla.get_mla_metadata()
        arguments = q, cache, None, None, LATENT, *plan, SCALE, False, True
        options = {"indices": draw.slots(_BATCH, 1, 200), "attn_sink": sink, "kv_format": name}
        yield _sample(mla.flash_mla_with_kvcache, f"sparse {name}", *arguments, **options)
    q, cache = draw.normal(3, 64, _WIDTH), draw.normal(_PAGES * PAGE_SIZE, 1, _WIDTH)
    yield _sample(mla.flash_mla_sparse_fwd, "", q, cache, draw.slots(3, 1, 200), SCALE)


def BatchAttention(q: Tensor, keys: Tensor, values: Tensor, *lists: Any) -> Any:
    """The class's `plan` and `run`, under its name."""
    attention = mla.BatchAttention("NHD", q.device)
    shape: Any = _HEADS, _KV_HEADS, _HEAD_WIDTH, _HEAD_WIDTH, PAGE_SIZE, True  # causal
    attention.plan(*lists, *shape)
    return attention.run(q, (keys, values))


def _aiter_shapes(dtype: torch.dtype) -> tuple[tuple[int, ...], tuple[int, ...]]:
    x = 16 // dtype.itemsize
    keys = _PAGES, _KV_HEADS, _HEAD_WIDTH // x, PAGE_SIZE, x
    return keys, (_PAGES, _KV_HEADS, PAGE_SIZE // x, _HEAD_WIDTH, x)


def _paged(draw: Draw) -> Iterator[Sample]:
    d, scale = _HEAD_WIDTH, _HEAD_WIDTH**-0.5
    keys, values = draw.normal(2, _PAGES, PAGE_SIZE, _KV_HEADS, d)
    for note, queries in (("decode", [1] * _BATCH), ("prefill", [1, 0, 40, 3])):
        lists = draw.starts(queries), *draw.page_lists(), draw.lengths
        q = draw.normal(sum(queries), _HEADS, d)
        yield _sample(BatchAttention, note, q, keys, values, *lists)

    q, where = draw.normal(_BATCH, _HEADS, d), (draw.table, draw.lengths)
    keys, transposed = keys.transpose(1, 2).contiguous(), values.permute(0, 2, 3, 1).contiguous()
    out = draw.zeros(_BATCH, 1, _HEADS, d)
    yield _sample(mla.paged_attention, "", out, q[:, None], keys, transposed, scale, *where)
    keys, values = (draw.normal(*shape) for shape in _aiter_shapes(torch.bfloat16))
    yield _sample(mla.pa_fwd, "", q, keys, values, *where, _COLUMNS)
    unscaled = draw.zeros(0, dtype=torch.float32)
    rest = unscaled, unscaled, max(LENGTHS), _KV_HEADS, scale, 1.0, 1.0, PAGE_SIZE, 0
    yield _sample(mla.pa_fwd_naive, "", q, keys, transposed, *where, *rest)
    for name, dtype in _FP8.items():
        caches = (draw.normal(*shape, dtype=dtype) for shape in _aiter_shapes(dtype))
        scales = draw.normal(2, _PAGES, _KV_HEADS, PAGE_SIZE, 1).float().abs() * _BYTE_SCALE
        yield _sample(mla.pa_fwd_asm, name, q, *caches, *where, _COLUMNS, 1, *scales)


def _varlen(draw: Draw) -> Iterator[Sample]:
    d, lengths = _WIDTH // 3, (100, 37)
    qkv, starts = draw.normal(sum(lengths), 4, 2 * d + _HEAD_WIDTH), draw.starts(lengths)
    q, kv = qkv[..., :d], qkv[..., d:]
    lists = starts, starts, max(lengths), max(lengths)
    yield _sample(mla.flash_attn_varlen_func, "", q, kv[..., :d], kv[..., d:], *lists, causal=True)
    yield _sample(mla.flash_attn_varlen_kvpacked_func, "", q, kv, *lists, d, causal=True)
    yield _sample(mla.flash_attn_varlen_qkvpacked_func, "", qkv, *lists[1:3], d, causal=True)


def _writers(draw: Draw) -> Iterator[Sample]:
    tokens, fp8 = 20, torch.float8_e4m3fn
    slots = draw.shuffled(_PAGES * PAGE_SIZE)[:tokens].long()
    parts = draw.normal(tokens, LATENT), draw.normal(tokens, ROPE)
    cache = draw.zeros(_PAGES, PAGE_SIZE, _WIDTH, dtype=fp8)
    yield _sample(mla.concat_and_cache_mla, "", *parts, cache, slots, "fp8_e4m3", draw.scale)
    plain = draw.normal(1, PAGE_SIZE, 1, _WIDTH)
    yield _sample(mla.quantize_k_cache, "", plain, "v32")
    yield _sample(mla.dequantize_k_cache, "", mla.quantize_k_cache(plain, "v32"), "v32")
    yield _sample(mla.topk_to_slots, "", draw.slots(_BATCH, 1, 200), draw.table, PAGE_SIZE)

    new = draw.normal(2, tokens, _KV_HEADS, _HEAD_WIDTH)
    flat = draw.zeros(2, _PAGES, PAGE_SIZE, _KV_HEADS, _HEAD_WIDTH)
    yield _sample(mla.reshape_and_cache_flash, "", *new, *flat, slots, "auto")
    caches = [draw.zeros(*shape, dtype=fp8) for shape in _aiter_shapes(fp8)]
    encoding = "fp8_e4m3", draw.scale, draw.scale
    yield _sample(mla.reshape_and_cache, "", *new, *caches, slots, *encoding, asm_layout=True)
    scales = draw.zeros(2, _PAGES, _KV_HEADS, PAGE_SIZE, dtype=torch.float32)
    function = mla.reshape_and_cache_with_pertoken_quant
    yield _sample(function, "", *new, *caches, *scales, slots, True)


def _merges(draw: Draw) -> Iterator[Sample]:
    v = draw.normal(3, _BATCH, _HEADS, LATENT)
    s = draw.normal(3, _BATCH, _HEADS, dtype=torch.float32)
    yield _sample(mla.merge_state, "", v[0], s[0], v[1], s[1])
    yield _sample(mla.merge_state_in_place, "", v[0], s[0], v[1], s[1])
    yield _sample(mla.merge_states, "", v.transpose(0, 1), s.transpose(0, 1))
    yield _sample(mla.merge_attn_states, "", v[2], v[0], s[0].T, v[1], s[1].T)


def samples(device: torch.device) -> Iterator[tuple[Sample, bool]]:
    """Each, and whether its kind of call may have a native kernel."""
    for make in (_plans, _dense, _sparse, _paged, _varlen, _writers, _merges):
        with mla.use_backend("reference"):
            made = list(make(Draw(device)))
        for sample in made:
            yield sample, make not in (_writers, _merges)
