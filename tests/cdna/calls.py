"""The public calls that are executed on the emulator. Each raises if its result is wrong."""

import io
from contextlib import redirect_stdout
from functools import partial
from unittest import mock

import pytest
import torch

import flash_mla_rocm as mla
from examples import tree_mask
from flash_mla_rocm.cli import check
from flash_mla_rocm.formats import FORMATS

from .. import test_cache_writers as writers
from ..accuracy import RELATIVE_L2
from ..cases import UNUSED_PAGE, make_case, random_lengths
from ..execution import short_pieces
from ..paged_cases import make_paged, per_head
from ..quantized_cases import make_quantized, make_ragged
from ..sparse_cases import Prefill, make_sparse
from ..storage import PACKED
from ..test_merge import assert_merged, make_states
from ..test_paged_native import check_prefills
from ..test_paged_writers import check_token_scales, check_writer
from ..test_schedule import check_plan
from . import gpu, kernel
from .budgets import BUDGETS
from .memory import Fault

CPU = torch.device("cpu")
LENGTHS = [330, 0, 65, 1]  # the first is split between programs, so the combine has work


def schedule():
    check_plan(CPU, [9000, -1, *random_lengths(40, 500)], 16, 1)


def dense(**shape):
    make_case(CPU, LENGTHS, **shape).check()


def invariant(make, *arguments, **options):
    case = make(CPU, *arguments, **options)
    with short_pieces():
        case.check(case.decode(enable_batch_invariant=True))


def past_4_gib():
    """Past 2 GiB, Triton loads with other instructions. Only the last pages are ever touched."""
    case = make_case(CPU, [100, 1])
    skipped = 2**32 // case.cache[0].nbytes + 1
    cache = case.cache.new_empty(skipped + len(case.cache), *case.cache.shape[1:])
    cache[skipped:] = case.cache
    table = torch.where(case.table == UNUSED_PAGE, UNUSED_PAGE, case.table + skipped)
    case.check(case.decode(k_cache=cache, block_table=table))


def quantized(*kind):
    make_quantized(CPU, kind, LENGTHS).check()


def ragged():
    kind = "e4m3fnuz", "e4m3fnuz"
    make_ragged(CPU, kind, [280, 3], [1, 2], h_q=8, page_size=1, logit_cap=30.0).check()


def sparse(name, **shape):
    """Formats are named, because on gfx942 the library does not infer the FP8 encoding."""
    case = make_sparse(CPU, name, b=2, topk=70, **shape).with_every_option()
    options = ["kv_format", "extra_kv_format"][: len(case.selections)] if name in PACKED else []
    case.check(case.decode(**dict.fromkeys(options, name)))


def paged_decode():
    make_paged(CPU, LENGTHS).check()


def paged_prefill():
    options = {"window_left": 40, "cap": 30.0, "sinks": per_head(CPU, -1, 3)}
    make_paged(CPU, [100, 7], [20, 1], dtype=torch.float16, **options).check()


def paged_as(call, **options):
    make_paged(CPU, [150, 17], **options).check(call)


def tree_variant():
    assert tree_mask.main(CPU) <= 2 * RELATIVE_L2[torch.bfloat16]


def write(name):
    slots = [*writers.SLOTS, -1, 2**32 + 1]
    source = writers.tokens(name, len(slots), CPU)
    cache = writers.write(name, source, writers.blank(name, CPU), slots)
    writers.assert_same_bytes(cache, writers.expected(name, source, slots))


def same_as_reference(call, *arguments):
    with mla.use_backend("reference"):
        expected = call(*arguments)
    writers.assert_same_bytes(call(*arguments), expected)
    return expected


def round_trip(name):
    source = writers.tokens(name, 6, CPU).view(2, 3, 1, -1)
    packed = same_as_reference(mla.quantize_k_cache, source, name)
    same_as_reference(mla.dequantize_k_cache, packed, name)


def topk_to_slots():
    generator = torch.Generator().manual_seed(0)
    positions = torch.randint(-1, 80, (2, 2, 50), generator=generator, dtype=torch.int32)
    table = torch.randperm(10, generator=generator, dtype=torch.int32).view(2, 5)
    same_as_reference(mla.topk_to_slots, positions, table, 16)


def merge():
    states = make_states(CPU, 3)
    assert_merged(mla.merge_states(*states), *states)


def every_call():
    """`python -m flash_mla_rocm check`, without the repeats that it times."""
    with mock.patch.object(check, "seconds_per_call", return_value=0):
        with redirect_stdout(io.StringIO()) as table:
            passed = check.check(CPU, "native")
    refused = ", native: " in table.getvalue()
    assert passed and not refused, table.getvalue()


def without_barriers():
    """The emulator must object to a real kernel that lacks the barrier before its first product."""
    whole = kernel.Kernel.launch

    def launch(self, *arguments):
        before, *rest = self.assembly.partition("v_mfma")
        if rest[0]:
            before = "s_nop 0".join(before.rsplit("s_barrier", 1))
        whole(kernel.Kernel("".join([before, *rest]), self.name), *arguments)

    with mock.patch.object(kernel.Kernel, "launch", launch), pytest.raises(Fault, match="LDS race"):
        dense()


def with_shorter_tensors():
    """It must also object when each tensor lacks its last byte."""
    whole = gpu.bytes_of
    with mock.patch.object(gpu, "bytes_of", lambda storage: whole(storage)[:-1]):
        with pytest.raises(Fault, match="global access out of bounds.*_load_"):
            dense()


def over_budget():
    """Triton's four waves each repeat Q K^T, which the counts must notice."""
    with pytest.raises(AssertionError, match="matrix instructions, where"):
        BUDGETS["count-dense-bf16-16"]()


_BOTH = {
    "schedule": schedule,
    "dense-bf16": dense,
    "dense-fp16": partial(dense, dtype=torch.float16, h_q=10, s_q=2, causal=True, page_size=16),
    "dense-invariant": partial(invariant, make_case, [330, 1]),
    "sparse-invariant": partial(invariant, make_sparse, "fp16", b=1, topk=330),
    "dense-4gib": past_4_gib,
    **{f"dense-{name}": partial(quantized, name, "bf16") for name in ("e4m3fn", "e5m2", "int8")},
    "ragged-e4m3fnuz": ragged,
    **{f"sparse-{name}": partial(sparse, name) for name in ("v32", "v32_fnuz", "v4")},
    "prefill-bf16": partial(sparse, "bf16", call=Prefill),
    "paged-decode": paged_decode,
    "paged-prefill": paged_prefill,
    "paged-hygon": partial(paged_as, "hygon"),
    "paged-aiter": partial(paged_as, "asm", format="e4m3fnuz", scales="token"),
    "paged-varlen": partial(paged_as, "varlen", queries=[20, 3]),
    "fault-barriers": without_barriers,
    "fault-bounds": with_shorter_tensors,
}
_NATIVE = {
    "dense-wide": partial(dense, h_q=72),
    "dense-512": partial(dense, d=512),
    "dense-e4m3fnuz": partial(quantized, "e4m3fnuz", "bf16"),
    "dense-fp8-query": partial(quantized, "e4m3fn", "e4m3fn"),
    "sparse-bf16": partial(sparse, "bf16"),
    "sparse-v4_fnuz": partial(sparse, "v4_fnuz"),
    "prefill-v32": partial(sparse, "v32", call=Prefill),
    "paged-prefills": partial(check_prefills, CPU, [9, 45, 0, 5]),
    "every-call": every_call,
}
_TRITON = {
    "sparse-v41_fp4": partial(sparse, "v41_fp4"),
    "paged-variant": tree_variant,
    "write-pages-bf16": partial(check_writer, CPU, "bf16", ("NHD", "NHD")),
    "write-pages-e4m3fnuz": partial(check_writer, CPU, "e4m3fnuz", ("x_packed", "shuffled")),
    "write-token-scales": partial(check_token_scales, CPU, "e4m3fn", 448, True),
    **{f"write-{name}": partial(write, name) for name in FORMATS},
    "round-trip-v4": partial(round_trip, "v4"),
    "topk-to-slots": topk_to_slots,
    "merge": merge,
    "fault-budget": over_budget,
}
CALLS = {"native": _BOTH | _NATIVE | BUDGETS, "triton": _BOTH | _TRITON}
