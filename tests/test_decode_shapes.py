"""Dense decode against the oracle, over the shapes that it takes.

The native loops take up to 16, up to 32, or blocks of 64 query rows per cache head, and pair the
blocks when their number is even. They walk 64-token tiles, which they load in one way for pages
that are a multiple of 8 tokens, and in another for other pages and for partial tiles.

Triton compiles a kernel for each page size, so other tests keep to 64, 16, 1 and 61.
"""

import pytest
import torch

from .cases import (
    each,
    each_dtype,
    each_loop,
    each_mask,
    each_width,
    make_case,
    narrow_and_wide,
    random_lengths,
)

SMALL = [130, 0, 7, 64]
BATCHES = {
    "many_short": [*random_lengths(300, 200), 1, 63, 64, 65, 128, 0],
    "few_long": [9000, 1, 4096, 2500],
}
each_batch = pytest.mark.parametrize("lengths", BATCHES.values(), ids=BATCHES)


def each_query_shape(*shapes):
    ids = [f"h_q{h_q}-s_q{s_q}-h_kv{h_kv}" for h_q, s_q, h_kv in shapes]
    return pytest.mark.parametrize(("h_q", "s_q", "h_kv"), shapes, ids=ids)


@each_loop
@pytest.mark.parametrize("length", [1, 64, 128, 200])
def test_one_request(backend, h_q, length):
    make_case(backend.device, [length], h_q=h_q).check()


@each_dtype
@each_width
@narrow_and_wide
def test_dtypes_and_widths(backend, h_q, d, dtype):
    make_case(backend.device, SMALL, h_q=h_q, d=d, dtype=dtype).check()


@each("h_q", [1, 4, 6, 12, 20, 24, 48, 96])
def test_head_counts(backend, h_q):
    make_case(backend.device, SMALL, h_q=h_q).check()


@each_mask
@each_query_shape((4, 3, 1), (16, 2, 1), (20, 5, 1), (1, 70, 1), (8, 2, 2), (6, 1, 6), (72, 3, 3))
def test_query_tokens_and_cache_heads(backend, h_q, s_q, h_kv, causal):
    make_case(backend.device, [66, 2, 0], h_q=h_q, s_q=s_q, h_kv=h_kv, causal=causal).check()


@each("page_size", [1, 2, 16, 48, 61, 256, 1280])
def test_page_sizes(backend, page_size):
    make_case(backend.device, [300, 5, 64], page_size=page_size).check()


@pytest.mark.parametrize(
    ("d", "d_v", "dtype"),
    [
        (288, 256, torch.bfloat16),
        (320, 256, torch.float16),
        (576, 576, torch.bfloat16),
        (72, 40, torch.float16),
    ],
    ids=str,
)
def test_other_latent_sizes(portable_backend, d, d_v, dtype):
    make_case(portable_backend.device, SMALL, s_q=2, d=d, d_v=d_v, dtype=dtype, causal=True).check()


@each_batch
@each("page_size", [64, 16, 1, 61])
@each_dtype
@each_width
@each_query_shape((16, 1, 1), (16, 2, 1), (64, 1, 1), (128, 1, 1), (48, 3, 1), (128, 2, 1))
def test_every_loop_and_load(native_backend, h_q, s_q, h_kv, d, dtype, page_size, lengths):
    make_case(
        native_backend.device,
        lengths,
        h_q=h_q,
        s_q=s_q,
        h_kv=h_kv,
        d=d,
        page_size=page_size,
        dtype=dtype,
        causal=True,
    ).check()


@each_batch
@each_query_shape(
    *[(h_q, 1, 1) for h_q in (1, 8, 9, 17, 28, 33, 63, 65, 96, 129)],
    *[(5, 3, 1), (7, 4, 1), (12, 5, 1), (20, 6, 1), (128, 3, 1)],
    *[(32, 1, 2), (24, 3, 3), (128, 1, 2), (96, 2, 2), (32, 1, 8)],
)
def test_partly_filled_blocks_and_cache_heads(gpu_backend, h_q, s_q, h_kv, lengths):
    make_case(gpu_backend.device, lengths, h_q=h_q, s_q=s_q, h_kv=h_kv, causal=True).check()


@each_batch
@each("page_size", [2, 8, 24, 48, 72, 100, 128, 1280])
@each_loop
def test_pages_that_straddle_or_hold_several_tiles(native_backend, h_q, page_size, lengths):
    make_case(native_backend.device, lengths, h_q=h_q, page_size=page_size).check()


@each_batch
@each("page_size", [64, 16, 1, 61])
@each_loop
def test_large_batches(gpu_backend, h_q, page_size, lengths):
    make_case(gpu_backend.device, lengths, h_q=h_q, page_size=page_size).check()


@each_mask
@each_query_shape((1, 16, 1), (1, 32, 1), (1, 200, 1), (16, 128, 1), (128, 70, 1), (160, 1, 160))
def test_many_query_tokens_or_cache_heads(gpu_backend, h_q, s_q, h_kv, causal):
    """The mask crosses tiles and splits; the last two have more blocks than a GPU has SMs."""
    lengths = [700, 3, 129, 0, 70]
    make_case(gpu_backend.device, lengths, h_q=h_q, s_q=s_q, h_kv=h_kv, causal=causal).check()


@each("b", [1, 2, 37, 131, 132, 133])
@narrow_and_wide
def test_equal_lengths(gpu_backend, h_q, b):
    make_case(gpu_backend.device, [1024] * b, h_q=h_q).check()


@each_dtype
@each_loop
def test_one_long_request_among_short_ones(gpu_backend, h_q, dtype):
    lengths = [*random_lengths(20, 100), 70_000, *random_lengths(20, 100, seed=1)]
    make_case(gpu_backend.device, lengths, h_q=h_q, dtype=dtype).check()


def test_requests_may_share_pages(backend):
    case = make_case(backend.device, [150, 150, 150]).with_lengths([150, 70, 128])
    case.table[1:] = case.table[0].clone()
    case.check()


@pytest.mark.parametrize("shape", [(0, 1, 16), (2, 0, 16), (2, 1, 0)], ids=["b", "s_q", "h_q"])
def test_an_empty_axis_gives_empty_results(backend, shape):
    b, s_q, h_q = shape
    case = make_case(backend.device, [5] * b)
    out, lse = case.decode(q=case.q.new_zeros(*shape, 576))
    assert (out.shape, out.dtype) == ((b, s_q, h_q, 512), torch.bfloat16)
    assert (lse.shape, lse.dtype) == ((b, h_q, s_q), torch.float32)
