"""The limits of docs/limits.md: a call works at each, and is refused at once past it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import flash_mla_rocm as mla
from flash_mla_rocm import limits
from flash_mla_rocm.paged.layouts import MAX_WIDTH

from .accuracy import assert_means
from .any_call import CACHES, CALLS, QUERIES, RESULTS, each_maker
from .cases import int32, make_case
from .sparse_cases import each_call, make_sparse

ROOT = Path(__file__).parents[1]


def small(name):
    return CALLS[name]("cpu", [70, 3])


def stretched(tensor, axis, size):
    """A view of any size that takes no memory."""
    return tensor.narrow(axis, 0, 1).expand(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])


def assert_past(limit, call, name, **changes):
    outs = call.new_results()
    message = rf"^{name}\b.* {re.escape(limit.unit)}, more than the limit of {limit.most:,}$"
    with pytest.raises(ValueError, match=message):
        call.call(**outs | changes)
    assert all(out.isnan().all() for out in outs.values())


def test_the_manual_states_them():
    rows = re.findall(r"\| ([\d,]+) \| 2\^", (ROOT / "docs/limits.md").read_text())
    stated = [each.most for each in vars(limits).values() if isinstance(each, limits.Limit)]
    assert [int(row.replace(",", "")) for row in rows] == [*stated, MAX_WIDTH]


@pytest.mark.parametrize("name", CALLS)
def test_too_many_queries_or_slots(name):
    call = small(name)
    (query,), q = QUERIES.intersection(call.arguments), call.q
    most_heads = stretched(q, q.ndim - 2, limits.HEADS.most)
    for limit, value in (
        (limits.QUERY_TOKENS, stretched(q, 0, limits.QUERY_TOKENS.most + 1)),
        (limits.HEADS, stretched(q, q.ndim - 2, limits.HEADS.most + 1)),
        (limits.ROWS, stretched(most_heads, 0, limits.ROWS.most // limits.HEADS.most + 1)),
    ):
        assert_past(limit, call, query, **{query: value})
    caches = {name: stretched(x, 0, 2**31) for name, x in call.tensors().items() if name in CACHES}
    assert_past(limits.SLOTS, call, next(iter(caches)), **caches)


@pytest.mark.parametrize(
    ("name", "argument", "limit", "size"),
    [
        ("dense", "block_table", limits.LENGTH, 2**24 + 1),
        ("hygon", "block_tables", limits.LENGTH, 2**26 + 1),
        ("asm", "block_tables", limits.LENGTH, 2**26 + 1),
        ("sparse", "indices", limits.TOPK, 2**24 + 1),
        ("prefill", "indices", limits.TOPK, 2**24 + 1),
        ("aiter", "qo_indptr", limits.REQUESTS, 2**24 + 2),
        ("batch", "qo_indptr", limits.REQUESTS, 2**24 + 2),
        ("varlen", "cu_seqlens_qo", limits.REQUESTS, 2**24 + 2),
    ],
)
def test_too_long_a_list(name, argument, limit, size):
    call = small(name)
    given = call.arguments[argument]
    assert_past(limit, call, argument, **{argument: stretched(given, given.ndim - 1, size)})


def test_too_long_a_request_without_a_table():
    call = small("aiter")
    pages = stretched(call.arguments["kv_indices"], 0, 2**24 + 2)
    starts = int32([0, 1, len(pages)], "cpu")
    assert_past(limits.LENGTH, call, "kv_indptr: request 1", kv_indices=pages, kv_indptr=starts)

    call = small("batch")
    changes = {"kv_indices": stretched(pages, 0, 2**27), "kv_indptr": int32([0, 1, 2**27], "cpu")}
    changes["kv_len_arr"] = int32([1, 2**30 + 1], "cpu")
    assert_past(limits.LENGTH, call, "kv_len_arr: request 1", **changes)

    call = small("varlen")
    changes = {name: stretched(call.arguments[name], 0, 2**30 + 2) for name in "kv"}
    changes["cu_seqlens_kv"] = int32([0, 1, 2**30 + 2], "cpu")
    assert_past(limits.LENGTH, call, "key offsets: request 1", **changes)


def test_too_large_a_plan():
    lengths = int32([1], "cpu")
    with pytest.raises(ValueError, match="^cache_seqlens has 16,777,217 requests"):
        mla.get_mla_metadata(lengths.expand(2**24 + 1), 16, 1)
    with pytest.raises(ValueError, match="^topk has 16,777,217 entries"):
        mla.get_mla_metadata(lengths, 16, 1, topk=2**24 + 1)
    with pytest.raises(ValueError, match="16,777,217 query tokens"):
        mla.get_mla_metadata(lengths, 2**24 + 1, 1, 1, topk=1)
    assert_past(limits.HEADS, small("batch"), "num_qo_heads", num_qo_heads=4097)


@each_maker("dense", "sparse", "batch")
def test_the_most_heads(device, make):
    make(device, [70], h_q=limits.HEADS.most).check()


def test_the_most_requests(native_backend, gpu_memory):
    """Each is the same request, whose query and table take no memory."""
    call = CALLS["hygon"](native_backend.device, [3], h_q=1)
    (expected,), _ = result = call.decode()
    call.check(result)
    by_request = {"query", "block_tables", "seq_lens", *RESULTS}.intersection(call.arguments)
    many = {name: stretched(call.arguments[name], 0, limits.REQUESTS.most) for name in by_request}
    (out,), _ = call.call(**many | {"out": many["out"].contiguous()})
    assert all((part == expected).all() for part in out.split(2**20))


def test_the_longest_request(native_backend):
    """Its table names the same few pages again and again. They hold 0 and 1 by halves."""
    page_size, pages = 1024, 16
    case = make_case(native_backend.device, [page_size * pages], page_size=page_size)
    case = case.averaging(lambda t: t >= page_size * pages // 2).with_lengths([limits.LENGTH.most])
    table = case.table[:, :pages].repeat(1, limits.LENGTH.most // page_size // pages)
    assert_means(case.but(table=table).decode(), 0.5, limits.LENGTH.most)


@each_call
def test_the_longest_list(native_backend, call):
    case = make_sparse(native_backend.device, "bf16", call=call, b=1)
    case = case.averaging({5: 1, 70: 3}, [[5, 70]])
    indices = case.main.indices.new_full((1, 1, limits.TOPK.most), -1)
    indices[..., -2:] = case.main.indices
    assert_means(case.but(main=case.main.but(indices=indices)).decode()[:2], 2, 2)


# Each input is one page, or one token, that stands for all.
_LONG_REQUESTS = """
import resource, torch, flash_mla_rocm as mla

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

length, half = 131_072, torch.bfloat16
q, cache = torch.ones(1, 1, 128, 576, dtype=half), torch.ones(1, 64, 1, 576, dtype=half)
table, lengths = torch.zeros(1, length // 64, dtype=torch.int32), torch.tensor([length])
slots, starts = torch.zeros(1, 1, length, dtype=torch.int32), torch.tensor([0, 1])
narrow, wide = (torch.ones(1, *shape, dtype=half) for shape in ((2, 64), (128, 256)))
packed, plan = mla.quantize_k_cache(cache, "v32"), mla.get_mla_metadata()
before = peak()
outs = [
    mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *plan)[0],
    mla.flash_mla_with_kvcache(q, packed, None, None, 512, *plan, indices=slots)[0],
]
for token, count in ((narrow, length), (wide, 4096)):
    keys, query = token.expand(count, -1, -1), q[0, ..., : token.shape[2]]
    outs += mla.flash_attn_varlen_func(query, keys, keys, starts, starts * count, 1, count)[:1]
assert all((out == 1).all() for out in outs)
print(peak() - before)
"""


def test_the_reference_takes_a_long_request_in_little_memory():
    command = [sys.executable, "-c", _LONG_REQUESTS]
    assert int(subprocess.check_output(command, cwd=ROOT)) < 2**30
