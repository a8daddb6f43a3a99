"""On Hopper a small prefill of few heads runs piece by piece, with the bits of whole queries."""

import pytest
import torch

from flash_mla_rocm.backends.native.ways import Kernel

from .accuracy import assert_same_bits
from .cases import each
from .layouts import guarded
from .sparse_cases import Prefill, make_sparse
from .test_sparse_loops import on_cpu, way_of


@pytest.mark.parametrize(
    ("h_q", "b", "topk", "kernel", "pieces"),
    [
        (4, 9, 2100, Kernel.PIECES, 5),
        (16, 140, 2048, Kernel.PIECES, 2),
        (8, 17, 640, Kernel.PIECES, 2),
        (16, 9, 512, Kernel.FOLDED, 1),
        (16, 130, 2048, Kernel.FOLDED, 1),
        (4, 9, 2**20, Kernel.FOLDED, 1),  # its pieces would need too much scratch
        (17, 9, 2048, Kernel.MAIN_LOOP, 1),
    ],
)
def test_pieces_are_for_queries_that_leave_processors_idle(h_q, b, topk, kernel, pieces):
    way = way_of(on_cpu("bf16", call=Prefill, h_q=h_q, b=b, topk=topk))
    assert (way.kernel, way.pieces) == (kernel, pieces)


@pytest.mark.parametrize(("b", "kernel"), [(30, Kernel.PIECES), (90, Kernel.FOLDED)])
def test_pieces_must_gain_more_over_a_cache_that_l2_cannot_hold(b, kernel):
    shape = {"call": Prefill, "h_q": 8, "b": b, "topk": 3072}
    assert way_of(on_cpu("bf16", **shape)).kernel == Kernel.PIECES
    assert way_of(on_cpu("bf16", tokens=90000, **shape)).kernel == kernel


@pytest.mark.parametrize(
    ("h_q", "b", "parts", "dealt"),
    [
        (8, 2200, 220, 16),
        (128, 1200, 78, 18),
        (8, 2100, 252, 15),
        (64, 1100, 176, 8),
        (64, 1130, 132, 0),
        (8, 930, 132, 0),
    ],
)
def test_the_odd_queries_of_a_long_prefill_get_a_block_each(h_q, b, parts, dealt):
    case = on_cpu("bf16", call=Prefill, h_q=h_q, b=b, topk=64)
    way = way_of(case)
    assert (way.params.sharing.parts, way.dealt) == (parts, dealt)
    assert not way_of(case.but(main=case.main.with_lengths([9] * b))).dealt


@pytest.mark.parametrize(("h_q", "b"), [(8, 2243), (16, 2112), (40, 2200), (64, 1100), (128, 1057)])
def test_every_query_of_a_long_prefill_is_taken(native_backend, h_q, b):
    case = make_sparse(native_backend.device, "bf16", call=Prefill, b=b, h_q=h_q, topk=70)
    with guarded(case.nan_out(), 0) as out:
        case.check(case.decode(out=out))


@each("h_q", [3, 8, 13, 16])
@each("topk", [2048, 2700])
@pytest.mark.parametrize(("kv_format", "d"), [("bf16", 576), ("bf16", 512), ("fp16", 576)])
def test_a_query_has_the_same_bits_among_few_and_many(native_backend, kv_format, d, topk, h_q):
    shape = {"call": Prefill, "b": 1050, "h_q": h_q, "d": d, "topk": topk, "tokens": 3000}
    plain = make_sparse(native_backend.device, kv_format, **shape)
    plain = plain.but(q=plain.q * 3)  # so that pieces differ in their maxima
    edges = [0, 1, 511, 512, 513, 1023, 1024, topk - 1, topk, 700]
    uneven = plain.with_sink().but(main=plain.main.with_holes().with_lengths(edges * 105))
    uneven.main.indices[8, :, :600] = -1
    for case in (plain, uneven):
        few = case.requests(slice(10))
        with guarded(few.nan_out(), 0) as out:
            result = few.decode(out=out)
            few.check(result, normal=False)
            *among_many, max_logits = (part[:10] for part in case.decode())
            assert_same_bits(result[:2], among_many)
            assert torch.equal(result[2], max_logits)


@each("b", [2, 132])
def test_equal_huge_scores_weigh_pieces_by_their_tokens(native_backend, b):
    case = make_sparse(native_backend.device, "bf16", call=Prefill, b=b, h_q=8)
    case = case.averaging({70: 1, 71: 5}, [[70] * 1536 + [71] * 512 + [70, 70, 70, 71] * 5] * b)

    def with_last_channel(values):
        values[..., -1] = 1
        return values

    case.q[..., -1] = 2.0**40
    out = case.with_values(with_last_channel).decode()[0]
    torch.testing.assert_close(out, torch.full_like(out, 2), rtol=0, atol=0)
