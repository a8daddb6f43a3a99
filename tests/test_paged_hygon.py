"""An early kernel behind Hygon's `paged_attention` had fifteen defects. Each has a test here."""

import pytest
import torch

from .accuracy import assert_same_bits
from .cases import each
from .layouts import interleaved, moved, padded
from .paged_cases import make_paged, per_head
from .storage import Stored

LENGTHS = [150, 37]


def test_1_the_softmax_and_query_scales_are_used(backend):
    case = make_paged(backend, LENGTHS, scale=0.3 * 0.7)
    case.check(case.run("hygon", scale=0.3, q_scale=torch.tensor([0.7], device=case.q.device)))


@pytest.mark.parametrize("word", ["", "auto", "fp8", "fp8_e4m3"])
def test_2_e4m3_is_not_read_as_e5m2(backend, word):
    case = make_paged(backend, [37], format="e4m3fn")
    case.check(case.run("hygon", kv_cache_dtype=word))


@each("format", ["e4m3fn", "e4m3fnuz", "e5m2", "int8"])
def test_3_the_declared_encoding_of_bytes_is_used(cpu_backend, format):
    case = make_paged(cpu_backend.device, [37], format=format)
    given = case.hygon_arguments()
    views = {name: given[name].view(torch.uint8) for name in ("key_cache", "value_cache")}
    case.check(case.run("hygon", **views))
    with pytest.raises(TypeError, match="^key_cache .* pass kv_cache_dtype"):
        case.run("hygon", **views, kv_cache_dtype="")


@each("page_size", [16, 48, 64, 256])
def test_4_any_page_size(backend, page_size):
    make_paged(backend, LENGTHS, page_size=page_size).check("hygon")


def test_5_large_logits_keep_their_precision(backend):
    """A shared channel lifts every base-2 logit to about 46, where bfloat16 has steps of 1/4."""
    case = make_paged(backend, LENGTHS)
    case.q[..., 0] = case.keys.data[..., 0] = 16
    case.check("hygon")


def test_6_calls_on_two_streams_share_no_scratch(backend):
    if backend.device.type != "cuda":
        pytest.skip("needs a GPU's streams")
    cases = [make_paged(backend, [length, 70]) for length in (9000, 7000)]
    alone = [case.hygon()[0] for case in cases]
    streams = [torch.cuda.Stream() for _ in cases]
    torch.cuda.synchronize()
    results = []
    for _ in range(10):
        for case, stream, expected in zip(cases, streams, alone, strict=True):
            with torch.cuda.stream(stream):
                results.append((case.hygon()[0], expected))
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for pair in results)


@each("max_seq_len", [0, 10, 8192])
def test_7_max_seq_len_does_not_cut_a_request(backend, max_seq_len):
    case = make_paged(backend, [600])
    case.check(case.run("hygon", max_seq_len=max_seq_len))


def test_8_an_empty_request_is_written(backend):
    out, _ = make_paged(backend, [0]).run("hygon")
    assert (out == 0).all()


def test_9_sinks_and_slopes_follow_the_head_with_several_queries(backend):
    device = backend.device
    options = {"slopes": per_head(device, 0.01, 0.4), "sinks": per_head(device, -2, 4).bfloat16()}
    make_paged(backend, LENGTHS, 9, **options).check("hygon")


def test_10_a_large_sink_does_not_overflow(backend):
    sinks = torch.tensor([-torch.inf, -1e4, 0, 20, 60, 200, 3e38, torch.inf])
    case = make_paged(backend, LENGTHS, sinks=sinks.to(backend.device))
    out, _ = case.run("hygon")
    exact, lse = case.exact()
    assert (out[:, :, 5:] == 0).all()  # below the least bfloat16
    case.check((out[:, :, :5], None), (exact[:, :, :5], lse[:, :5]))


def test_11_every_stride_is_read(backend):
    case = make_paged(backend, LENGTHS, 2)
    given = case.hygon_arguments()
    strided = {
        "query": moved(given["query"], padded(2, 1, 4)),
        "out": moved(given["out"], interleaved(1)),
        "key_cache": moved(given["key_cache"], interleaved(0)),
        "value_cache": moved(given["value_cache"], padded(3, 16, 0)),
        "block_tables": moved(given["block_tables"], interleaved(1)),
        "seq_lens": moved(given["seq_lens"], interleaved(0)),
    }
    no_lse = torch.zeros(1)
    assert_same_bits((case.run("hygon", **strided)[0], no_lse), (case.run("hygon")[0], no_lse))


@each("missing", ["k_scale", "v_scale"])
def test_12_either_scale_may_come_alone(backend, missing):
    case = make_paged(backend, [37], format="e4m3fn").but(**{missing: None})
    case.but(scale=0.125 if missing == "v_scale" else 0.006).check("hygon")


@pytest.mark.parametrize(
    ("format", "worth"),
    [("e4m3fn", [0, 1, 0, torch.nan, 2**-9]), ("e4m3fnuz", [0, 0.5, torch.nan, 240, 2**-10])],
)
def test_13_zero_nan_and_subnormal_codes(cpu_backend, format, worth):
    case = make_paged(cpu_backend.device, [1], format=format).but(v_scale=None)
    codes = torch.zeros_like(case.values.data, dtype=torch.uint8)
    codes[..., :5] = torch.tensor([0x00, 0x38, 0x80, 0x7F, 0x01])
    out, _ = case.but(values=Stored(codes.view(case.values.data.dtype), format)).run("hygon")
    expected = out.new_tensor(worth).expand(1, 1, 8, 5)
    torch.testing.assert_close(out[..., :5], expected, rtol=0, atol=0, equal_nan=True)


def test_14_ties_round_to_even_and_nothing_is_added_to_the_sum(backend):
    """Each mean is halfway between two bfloat16 numbers, so that the least bias shows."""
    case = make_paged(backend, [2])
    for first, even in ((128, 128), (129, 130)):
        out, _ = case.averaging(lambda t, first=first: first + t).run("hygon")
        assert (out == even).all()


@each("dtype", [torch.float32, torch.float8_e4m3fn])
def test_15_a_query_of_another_dtype_is_refused(dtype):
    case = make_paged(torch.device("cpu"), [5])
    with pytest.raises(TypeError, match="^query must have dtype"):
        case.run("hygon", query=case.q[:, None].to(dtype))
