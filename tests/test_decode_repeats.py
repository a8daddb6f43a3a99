"""A call whose signature has been seen before takes a short cut, and must behave the same."""

import weakref

import pytest
import torch

from flash_mla_rocm import flash_mla_with_kvcache_q_nope_pe, repeats, use_backend

from .accuracy import assert_same_bits
from .cases import each_width, make_case, narrow_and_wide


def seen_case(device, **shape):
    case = make_case(device, [700, 7, 130], **shape)
    case.check(case.call(case.plan()))
    return case


def other_tensors(case):
    """The same signature, at other addresses and with other values."""
    return case.but(
        q=-case.q, cache=case.cache * 0.5, table=case.table.flip(0), lengths=case.lengths.flip(0)
    )


def test_the_short_cut_is_taken(native_backend, monkeypatch):
    case = seen_case(native_backend.device)
    plan = case.plan()
    monkeypatch.setattr("flash_mla_rocm.dense.check_query", None)
    case.check(case.call(plan))


def test_only_the_same_signature_takes_it(monkeypatch):
    monkeypatch.setattr(repeats, "_prepared", {})
    monkeypatch.setattr(repeats.backends, "prepare", lambda _: lambda *_: ("short", "cut"))
    case = seen_case(torch.device("cpu"))
    assert other_tensors(case).call(case.plan()) == ("short", "cut")
    for change in (
        {"q": case.q.mT.contiguous().mT},
        {"q": case.q.half(), "k_cache": case.cache.half()},
        {"k_cache": torch.cat([case.cache, case.cache])},
        {"block_table": case.table.long()},
        {"softmax_scale": 0.5},
        {"out": case.nan_out()},
    ):
        assert isinstance(case.call(case.plan(), **change)[0], torch.Tensor)
    with pytest.raises(ValueError, match="q requires a gradient"):
        case.call(case.plan(), q=case.q.clone().requires_grad_())
    with pytest.raises(TypeError, match="block_table must be a tensor"):
        case.call(case.plan(), block_table=None)


@each_width
@narrow_and_wide
def test_other_tensors(backend, h_q, d):
    case = other_tensors(seen_case(backend.device, h_q=h_q, d=d))
    result = case.call(case.plan())
    case.check(result)
    repeats._prepared.clear()
    assert_same_bits(result, case.call(case.plan()))


def test_a_query_in_two_parts(backend):
    first = make_case(backend.device, [700, 7, 130])
    for case in (first, other_tensors(first)):
        parts = case.q[..., :512].contiguous(), case.q[..., 512:].contiguous()
        inputs = case.cache, case.table, case.lengths, 512, *case.plan()
        case.check(flash_mla_with_kvcache_q_nope_pe(*parts, *inputs, case.scale))


def test_an_unaligned_query(backend):
    case = seen_case(backend.device)
    shifted = case.q.new_empty(case.q.numel() + 1)[1:].view_as(case.q).copy_(case.q)
    case.check(case.call(case.plan(), q=shifted))


def test_mistakes_are_still_refused(backend):
    case = seen_case(backend.device, d=512)
    case.call(case.plan(), out=case.nan_out())
    with pytest.raises(ValueError, match="out must not share memory with q"):
        case.call(case.plan(), out=case.q)
    with pytest.raises(ValueError, match="q requires a gradient"):
        case.call(case.plan(), q=case.q.clone().requires_grad_())
    with pytest.raises(TypeError, match="head_dim_v"):
        case.call(case.plan(), head_dim_v=512.0)


def test_settings_still_count(native_backend, monkeypatch):
    case = seen_case(native_backend.device)
    too_long = case.with_lengths([10**6, 7, 130])
    with use_backend("reference"), pytest.raises(ValueError, match="request 0"):
        too_long.call(case.plan())
    monkeypatch.setenv("FLASH_MLA_ROCM_CHECK", "1")
    with pytest.raises(ValueError, match="request 0"):
        too_long.call(case.plan())


def test_no_tensor_is_kept_alive(backend):
    case = make_case(backend.device, [70, 7])
    cache, out = case.cache.clone(), torch.empty_like(case.nan_out())
    case.call(case.plan(), k_cache=cache, out=out)
    references = weakref.ref(cache), weakref.ref(out)
    del cache, out
    assert [reference() for reference in references] == [None, None]
