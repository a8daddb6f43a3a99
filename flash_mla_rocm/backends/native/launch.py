"""Hands pointers, strides and a stream to the extension.

The tuples here are the structs of csrc/params.h, field by field. None is a struct of zeros.
"""

from typing import Any

import torch
from torch import Tensor

from ... import timeline
from ...formats import Cache, Packed
from ...params import (
    MlaDecodeParams,
    Params,
    ScheduleParams,
    Selection,
    SparseDecodeParams,
    SparsePrefillParams,
)
from .ways import Kernel, Way, dense_way, sparse_way

VALUE_WIDTH = 512
_DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float8_e4m3fn: 2, torch.float8_e4m3fnuz: 3}
HALF_FORMATS = {"bf16", "fp16"}
FORMATS = {"bf16": 0, "fp16": 0, "fp8_e4m3": 1, "fp8_e5m2": 2, "int8": 3, "v32": 4, "v4": 5}
FORMATS |= {"fp8_e4m3fnuz": 6, "v32_fnuz": 7, "v4_fnuz": 8}

Struct = tuple[Any, ...]


def rows_of(tensor: Tensor, piece: int) -> Struct | None:
    """The pointer and outer strides of a 4-D tensor whose rows align to `piece` elements."""
    pointer = tensor.data_ptr()
    first, second, third, last = tensor.stride()
    if (first | second | third) % piece:
        sizes = tensor.shape  # the stride of an axis of size 1 means nothing
        first, second, third = (tensor.stride(i) * (sizes[i] > 1) for i in range(3))
    if last != 1 or (first | second | third) % piece or pointer % (piece * tensor.element_size()):
        return None
    return pointer, first, second, third


def vector(tensor: Tensor | None) -> Struct | None:
    return None if tensor is None else (tensor.data_ptr(), int(tensor.shape[0] > 1))


def _paged_cache(cache: Cache) -> Struct:
    data, stored = cache
    pages, page_size, _, _ = data.shape
    page, token, head, _ = data.stride()
    if isinstance(stored, Packed) and stored.split:
        token = stored.data_row_bytes
    size = data.element_size()
    return data.data_ptr(), pages, page_size, page * size, token * size, head * size


def _selection(selection: Selection) -> Struct:
    cache, indices, lengths = selection
    rows = (indices.data_ptr(), *indices.stride())
    return _paged_cache(cache), rows, indices.shape[2], vector(lengths)


class PreparedDecode:
    """A dense decode call that lacks only its addresses. It keeps no tensor of the call alive."""

    __slots__ = ("_device", "_float32", "_launch", "_lse_shape", "_out", "_out_shape", "_scratch")

    def __init__(self, launch: Any, params: MlaDecodeParams, scratch_size: int) -> None:
        self._launch = launch
        self._device = params.out.get_device()
        # `new_empty` is quickest with no keywords and no tuple.
        self._out, self._out_shape = params.out.new_empty(0), tuple(params.out.shape)
        self._float32, self._lse_shape = params.lse.new_empty(0), tuple(params.lse.shape)
        self._scratch = scratch_size

    def __call__(
        self,
        q: Tensor,
        q_pe: Tensor | None,
        cache: Tensor,
        table: Tensor,
        lengths: Tensor,
        plan: Tensor,
        _num_splits: Tensor | None,
        out: Tensor | None,
    ) -> tuple[Tensor, Tensor] | None:
        if out is None:
            out = self._out.new_empty(*self._out_shape)
        nope, keys, results = q.data_ptr(), cache.data_ptr(), out.data_ptr()
        rope = 0 if q_pe is None else q_pe.data_ptr()
        if (nope | rope | keys | results) % 16 or results in (nope, rope, keys):
            return None
        lse = self._float32.new_empty(*self._lse_shape)
        scratch = self._float32.new_empty(self._scratch) if self._scratch else None
        inputs = nope, rope, keys, table.data_ptr(), lengths.data_ptr(), plan.data_ptr()
        outputs = results, lse.data_ptr(), 0 if scratch is None else scratch.data_ptr()
        stream = self._device, torch._C._cuda_getCurrentRawStream(self._device)
        self._launch(inputs, outputs, stream)
        return out, lse


class Launch:
    """One call. It holds the scratch, and any copies, until the kernels are in the stream."""

    __slots__ = ("_extension", "_held", "stream")

    def __init__(self, extension: Any, device_tensor: Tensor) -> None:
        device = device_tensor.get_device()
        self._extension = extension
        self.stream = device, torch._C._cuda_getCurrentRawStream(device)
        self._held: list[Tensor] = []

    def start(self, params: Params) -> None:
        if isinstance(params, MlaDecodeParams):
            target, struct = self._mla_decode(params)
            self._extension.mla_decode(struct, self.stream)
            if target is not params.out:
                params.out.copy_(target)
        elif isinstance(params, SparseDecodeParams | SparsePrefillParams):
            logits = params.max_logits if isinstance(params, SparsePrefillParams) else None
            self._sparse(sparse_way(self._extension, params), logits)
        else:
            assert isinstance(params, ScheduleParams)
            lengths, cut, plan, num_splits = params
            struct = (
                lengths.data_ptr(),
                len(lengths),
                *cut,
                plan.data_ptr(),
                num_splits.data_ptr(),
            )
            self._extension.schedule(struct, self.stream)

    def prepare(self, params: MlaDecodeParams) -> PreparedDecode | None:
        """None for a call that needs copies, or does not use its plan."""
        in_place = all(t is None or rows_of(t, 8) for t in (params.q, params.q_pe, params.out))
        if not in_place or params.plan is None:
            return None
        struct = self._mla_decode(params)[1]
        scratch_size = self._held[0].numel() if self._held else 0
        return PreparedDecode(self._extension.prepare_mla_decode(struct), params, scratch_size)

    def _mla_decode(self, params: MlaDecodeParams) -> tuple[Tensor, Struct]:
        """Returns the tensor that the kernels will write, and the call's struct."""
        q, q_pe, cache, table, lengths, scale, causal, _, _, _, out, lse = params[:12]
        q_scale, k_scale, cap, ragged = params[12:16]
        _, s_q, h_q, _ = out.shape
        h_kv = cache.data.shape[2]
        starts = None
        if ragged:
            starts = ragged.query_starts.data_ptr(), ragged.page_starts.data_ptr(), s_q
            s_q = ragged.max_queries
        target, results = self.results(out, lse)
        shared, rows = dense_way(self._extension, params)
        struct = (
            (*self.types(q, out), s_q, h_kv, h_q // h_kv, scale, *self._query(q, q_pe), *results),
            (vector(q_scale), vector(k_scale), cap, None, 0),
            FORMATS[cache.format.name],
            _paged_cache(cache),
            (table.data_ptr(), table.shape[1], *table.stride()),
            lengths.data_ptr(),
            starts,
            causal,
            timeline.struct(),
            rows,
            *self._sharing(shared, len(lengths), rows, h_kv * -(-s_q * h_q // (h_kv * rows))),
        )
        return target, struct

    def _sparse(self, way: Way, max_logits: Tensor | None) -> None:
        params, rows, kernel, pieces, dealt = way
        q, selections, sink, scale, _, _, _, out, lse, _ = params
        b, s_q, h_q, _ = out.shape
        target, results = self.results(out, lse)
        shared, scratch = self._sharing(params, b * s_q * pieces, rows, -(-h_q // rows))
        if kernel == Kernel.PIECES:
            scratch = self._scratch(lse, self._extension.piece_scratch_bytes(b * pieces * rows))
        struct = (
            (*self.types(q, out), s_q, 1, h_q, scale, *self._query(q, None), *results),
            (None, None, 0.0, vector(sink), 0 if max_logits is None else max_logits.data_ptr()),
            FORMATS[selections[0].cache.format.name],
            _selection(selections[0]),
            _selection(selections[1]) if len(selections) > 1 else None,
            timeline.struct(),
            *(rows, kernel, dealt, shared, scratch),
        )
        self._extension.sparse(struct, self.stream)
        if target is not out:
            out.copy_(target)

    @staticmethod
    def types(q: Tensor, out: Tensor) -> tuple[int, int]:
        return _DTYPES[q.dtype], _DTYPES[out.dtype]

    def aligned(self, tensor: Tensor) -> tuple[Tensor, Struct]:
        """A query or output whose rows the kernels can reach, 8 elements at a time; or a copy."""
        if rows := rows_of(tensor, 8):
            return tensor, rows
        self._held.append(tensor.clone(memory_format=torch.contiguous_format))
        return self.aligned(self._held[-1])

    def _query(self, q: Tensor, q_pe: Tensor | None) -> tuple[Struct, Struct | None]:
        nope = self.aligned(q)[1]
        if q_pe is not None:
            return nope, self.aligned(q_pe)[1] if q_pe.shape[3] else None
        if q.shape[3] == VALUE_WIDTH:
            return nope, None
        return nope, (nope[0] + VALUE_WIDTH * q.element_size(), *nope[1:])

    def results(self, out: Tensor, lse: Tensor) -> tuple[Tensor, tuple[Struct, Struct]]:
        target, rows = self.aligned(out)
        batch, head, query = lse.stride()
        return target, (rows, (lse.data_ptr(), batch, query, head))

    def _sharing(
        self, params: MlaDecodeParams | SparseDecodeParams, requests: int, rows: int, blocks: int
    ) -> tuple[Struct, int]:
        """The struct, and the scratch that it needs for parts of so many `blocks` of `rows`."""
        cut, plan, cutting = params.sharing, params.plan, params.cutting
        struct = requests, *cut, params.split, 0 if plan is None else plan.data_ptr(), cutting
        if cutting and cutting.most > 1:
            size = self._extension.cutting_scratch_bytes(rows, blocks, struct)
        elif params.split and cut.parts > 1:
            size = self._extension.scratch_bytes(rows, blocks, cut.parts)
        else:
            return struct, 0
        return struct, self._scratch(params.lse, size)

    def _scratch(self, float32: Tensor, size: int) -> int:
        self._held.append(float32.new_empty(size // 4))
        return self._held[-1].data_ptr()
