"""FlashInfer's BatchAttention: any mix of prefill and decode, planned once for all layers."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from .. import checks, limits, timeline
from ..backends import validate
from ..caches import Declared
from ..formats import PLAIN_BYTE, PLAIN_HALF, Pages
from ..memo import Memo
from ..params import PageTable, Scoring
from ..variant import Variant
from . import call, layouts, traced
from .layouts import Given

_LAYOUTS = {"NHD": layouts.NHD, "HND": layouts.HND}
_FORMATS = PLAIN_HALF | PLAIN_BYTE


class _Sizes(NamedTuple):
    num_qo_heads: int
    num_kv_heads: int
    head_dim_qk: int
    head_dim_vo: int
    page_size: int


class _Batch(NamedTuple):
    offsets: Tensor  # int32 [3 b + 2]: where requests start in q and in `ids`, and their lengths
    ids: Tensor  # int32 [1, entries]
    tokens: int
    most_queries: int
    sizes: _Sizes
    longest: int

    def can_become(self, other: "_Batch") -> bool:
        """Whether a graph of this batch would run `other`, given its offsets."""
        return (
            (self.sizes, self.offsets.shape) == (other.sizes, other.offsets.shape)
            and self.ids.data_ptr() == other.ids.data_ptr()
            and self.ids.shape[1] >= other.ids.shape[1]
            and self.tokens >= other.tokens
            and self.most_queries >= other.most_queries
        )


class _Plan(NamedTuple):
    batch: _Batch
    scoring: Scoring
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype
    split: bool
    profiled: bool
    memo: Memo


class BatchAttention(traced.Findable):
    """Attention for a ragged batch over a paged cache.

    Args:
        kv_layout: `"NHD"` for `[pages, page_size, h_kv, width]`, or `"HND"` for
            `[pages, h_kv, page_size, width]`.
        device: where `run`'s tensors are.
    """

    def __init__(self, kv_layout: str = "NHD", device: torch.device | str = "cuda") -> None:
        if not isinstance(kv_layout, str) or kv_layout not in _LAYOUTS:
            raise ValueError(f"kv_layout must be 'NHD' or 'HND', got {kv_layout!r}")
        if torch.device(device).type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device is {device}, but there is no GPU: pass device='cpu'")
        self._layout = _LAYOUTS[kv_layout]
        self._device = torch.empty(0, device=device).device  # with its index
        self._plan: _Plan | None = None
        self._captured: dict[int, _Plan] = {}  # graphs point at their tensors

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int,
        page_size: int,
        causal: bool = False,
        sm_scale: float | None = None,
        logits_soft_cap: float | None = None,
        q_data_type: torch.dtype | str = torch.bfloat16,
        kv_data_type: torch.dtype | str = torch.bfloat16,
        use_profiler: bool = False,
        *,
        window_left: int = -1,
        alibi_slopes: Tensor | None = None,
        variant: Variant | None = None,
        o_data_type: torch.dtype | str | None = None,
        enable_batch_invariant: bool = False,
    ) -> None:
        """Checks and keeps a batch. It synchronises. If it raises, the last plan still holds.

        Args:
            qo_indptr, kv_indptr: `[b + 1]`, where each request starts in q and in `kv_indices`.
            kv_indices: page ids. An int32 tensor on the device is kept by reference.
            kv_len_arr: `[b]` lengths in tokens. These four may be on any device.
            sm_scale: `head_dim_qk ** -0.5` by default.
            logits_soft_cap: if positive, a logit `s` becomes `cap * tanh(s / cap)`.
            q_data_type, o_data_type: bfloat16 or float16; by default the output's is the query's.
            kv_data_type: the query's, an FP8 dtype or int8.
            use_profiler: makes `run` record a timeline in its `profiler_buffer`.
            window_left: a query sees this many keys before its own; -1 is all.
            alibi_slopes: `[h_q]`. A logit loses the slope times the key's distance from the query.
            variant: the caller's own score and mask functions.
            enable_batch_invariant: makes a request's bits independent of the rest of the batch.
        """
        sizes = _sizes(num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, page_size)
        q_dtype = _dtype("q_data_type", q_data_type, checks.HALF_DTYPES)
        memo = Memo(self._device)  # before `_batch` synchronises, so any stream may use it
        plan = _Plan(
            _batch(qo_indptr, kv_indptr, kv_indices, kv_len_arr, sizes, self._device),
            Scoring(
                checks.softmax_scale("sm_scale", sm_scale, sizes.head_dim_qk),
                cap=_cap(logits_soft_cap),
                slopes=checks.per_head(
                    "alibi_slopes", alibi_slopes, sizes.num_qo_heads, self._device
                ),
                variant=_variant(variant, self._device),
                left=call.window("window_left", window_left),
                right=0 if checks.flag("causal", causal) else -1,
            ),
            q_dtype,
            _dtype("kv_data_type", kv_data_type, (q_dtype, *PLAIN_BYTE)),
            _dtype("o_data_type", o_data_type or q_dtype, checks.HALF_DTYPES),
            split=not checks.flag("enable_batch_invariant", enable_batch_invariant),
            profiled=checks.flag("use_profiler", use_profiler),
            memo=memo,
        )
        for captured in self._captured.values():
            if captured.batch.can_become(plan.batch):
                with torch.inference_mode():  # in which the captured plan may have been made
                    captured.batch.offsets.copy_(plan.batch.offsets)
                captured.memo.filled_in = None
        self._plan = plan

    def run(
        self,
        q: Tensor,
        kv_cache: Tensor | tuple[Tensor, Tensor],
        out: Tensor | None = None,
        lse: Tensor | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        logits_soft_cap: float | None = 0.0,
        profiler_buffer: Tensor | None = None,
        kv_cache_sf: object = None,
        *,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Runs the planned batch. It does not synchronise, and can be captured in a graph.

        Args:
            q: `[tokens, h_q, d]`. It may have padding after the planned tokens.
            kv_cache: `(keys, values)`, or one tensor with the two on axis 1.
            k_scale, v_scale: one number or `[h_kv]`; they multiply the numbers in the cache.
            logits_soft_cap: if positive, replaces the planned cap.
            profiler_buffer: with `use_profiler`, a buffer as `record_timeline` takes.
            kv_cache_sf: must be None.
            sinks: `[h_q]` logits that join the softmax with a value of 0, and stay out of `lse`.

        Returns:
            `out [tokens, h_q, d_v]` and the float32 base-2 log-sum-exp `[tokens, h_q]`. A row with
            no keys has 0 and -inf.
        """
        plan, device = self._plan, self._device
        if plan is None:
            raise RuntimeError("BatchAttention.run needs a batch: call plan first")
        if plan.profiled:
            timeline.checked("profiler_buffer", profiler_buffer, device)
        else:
            checks.absent("needs a plan with use_profiler=True", profiler_buffer=profiler_buffer)
        checks.absent("must be None: NVFP4 caches are not supported", kv_cache_sf=kv_cache_sf)
        if traced.is_compiling():
            checks.absent("must be None under torch.compile", profiler_buffer=profiler_buffer)
            options = out, lse, k_scale, v_scale, logits_soft_cap, sinks
            return traced.run(self, plan.out_dtype, q, kv_cache, options)
        batch, sizes = plan.batch, plan.batch.sizes
        b = len(batch.offsets) // 3
        query_starts, page_starts, lengths = batch.offsets.split([b + 1, b + 1, b])

        query = call.queries("q", q, call.TOKEN_AXES)
        query = query._replace(starts=query_starts, most=batch.most_queries)
        _check_planned_query(q, plan, device)
        keys, values = self._cache(kv_cache, query, plan)
        kv = (
            layouts.with_scale(keys, "k_scale", k_scale),
            layouts.with_scale(values, "v_scale", v_scale),
        )
        scoring = plan.scoring._replace(
            cap=_cap(logits_soft_cap) or plan.scoring.cap,
            sink=checks.per_head("sinks", sinks, sizes.num_qo_heads, device),
        )
        out = call.output("out", out, query, kv, plan.out_dtype)
        if lse is None:
            lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
        checks.result("lse", lse, ("tokens", "h_q"), q.shape[:2], (torch.float32,), device)
        checks.apart("lse", lse, q=q, out=out)

        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured[id(plan)] = plan
        table = PageTable(batch.ids, page_starts, lengths)
        planned = slice(batch.tokens)
        query = query._replace(q=q[planned])
        arguments = query, kv, table, scoring, out[planned], lse[planned], plan.split
        with (
            nullcontext() if profiler_buffer is None else timeline.record_timeline(profiler_buffer)
        ):
            call.attend(*arguments, base_2=True, longest=batch.longest, memo=plan.memo)
        return out, lse

    def _cache(self, kv_cache: object, query: call.Queries, plan: _Plan) -> tuple[Pages, Pages]:
        if isinstance(kv_cache, Tensor):
            if kv_cache.ndim != 5 or kv_cache.shape[1] != 2:
                axes = ", ".join(self._layout.axes[1:])
                raise ValueError(
                    f"kv_cache must have shape [pages, 2, {axes}], got {list(kv_cache.shape)}"
                )
            kv_cache = kv_cache.unbind(1)
        if not isinstance(kv_cache, tuple | list) or len(kv_cache) != 2:
            raise TypeError(f"kv_cache must be a tensor or a pair, got {type(kv_cache).__name__}")

        # Plain bytes are read as the plan says.
        views = (torch.uint8, torch.int8) if plan.kv_dtype in PLAIN_BYTE else ()
        dtypes = tuple(dict.fromkeys((plan.kv_dtype, *views)))
        declared = Declared("kv_data_type", _FORMATS[plan.kv_dtype].name, dtypes=dtypes)
        key, value = (Given(f"kv_cache[{i}]", kv_cache[i], self._layout) for i in (0, 1))
        keys, values = call.attended(query, key, value, declared)
        for name, size in (
            ("num_kv_heads", keys.heads),
            ("page_size", keys.page_size),
            ("head_dim_vo", values.channels),
        ):
            if size != (planned := getattr(plan.batch.sizes, name)):
                raise ValueError(
                    f"kv_cache [{', '.join(self._layout.axes)}] must have the planned "
                    f"{name} of {planned}, got {size}"
                )
        return keys, values


def _sizes(*values: object) -> _Sizes:
    sizes = _Sizes(*map(checks.positive_int, _Sizes._fields, values))
    limits.HEADS.check("num_qo_heads", sizes.num_qo_heads)
    if sizes.num_qo_heads % sizes.num_kv_heads:
        raise ValueError(
            f"num_kv_heads must divide the {sizes.num_qo_heads} query heads, "
            f"got {sizes.num_kv_heads}"
        )
    for name in ("head_dim_qk", "head_dim_vo"):
        if (width := getattr(sizes, name)) > layouts.MAX_WIDTH:
            raise ValueError(f"{name} must be at most {layouts.MAX_WIDTH}, got {width}")
    return sizes


def _batch(
    qo_indptr: object,
    kv_indptr: object,
    kv_indices: object,
    kv_len_arr: object,
    sizes: _Sizes,
    device: torch.device,
) -> _Batch:
    query_starts = checks.offsets("qo_indptr", qo_indptr, None).cpu()
    b = len(query_starts) - 1
    page_starts = checks.lengths("kv_indptr", kv_indptr, "b + 1", b + 1, None).cpu()
    lengths = checks.lengths("kv_len_arr", kv_len_arr, "b", b, None).cpu()
    ids = checks.indices("kv_indices", kv_indices, ("pages",), None)

    if first := int(query_starts[0]):
        raise ValueError(f"qo_indptr must start at 0, got {first}")
    queries = validate.check_offsets("qo_indptr", query_starts, "q", None)
    limits.QUERY_TOKENS.check("qo_indptr", int(query_starts[-1]))
    pages = validate.check_offsets("kv_indptr", page_starts, "kv_indices", len(ids))
    validate.check_lengths("kv_len_arr", lengths, pages * sizes.page_size)
    offsets = torch.cat([query_starts, page_starts, lengths]).to(device)
    most_queries = max([1, *queries.tolist()])
    longest = _longest(lengths, (len(ids) - int(pages.sum())) * sizes.page_size)
    tokens = int(query_starts[-1])
    return _Batch(offsets, ids.to(device)[None], tokens, most_queries, sizes, longest)


def _longest(lengths: Tensor, spare: int) -> int:
    """The tokens to expect in a request at most. In a graph, one may grow into the spare ids."""
    return max([1, *lengths.tolist()]) + spare


def _dtype(name: str, value: object, allowed: tuple[torch.dtype, ...]) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {value!r}")
    return dtype


def _cap(value: object) -> float:
    return 0.0 if value is None else checks.soft_cap("logits_soft_cap", value)


def _variant(value: object, device: torch.device) -> Variant | None:
    if value is None:
        return None
    if not isinstance(value, Variant):
        raise TypeError(f"variant must be a Variant, got {type(value).__name__}")
    for number, extra in enumerate(value.extras):
        if isinstance(extra, Tensor) and extra.device != device:
            raise ValueError(f"variant must have extras[{number}] on {device}, got {extra.device}")
    return value


def _check_planned_query(q: Tensor, plan: _Plan, device: torch.device) -> None:
    checks.tensor("q", q, call.TOKEN_AXES, (plan.q_dtype,), device)
    sizes, tokens = plan.batch.sizes, plan.batch.tokens
    if len(q) < tokens or q.shape[1:] != (sizes.num_qo_heads, sizes.head_dim_qk):
        raise ValueError(
            f"q must have the planned shape {[tokens, sizes.num_qo_heads, sizes.head_dim_qk]}, "
            f"got {list(q.shape)}"
        )
