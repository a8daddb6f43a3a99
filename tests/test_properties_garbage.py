"""Garbage in what only the device can see: nothing beside the tensors is read or written."""

from contextlib import ExitStack

import pytest
import torch
from hypothesis import strategies as st

import flash_mla_rocm as mla

from .any_call import QUERY_OFFSETS, each_maker
from .garbage import with_garbage
from .layouts import guarded, padded
from .strategies import draw_call, each_family, one

SEEDS = st.integers(0, 9999)


def surrounded(tensor, byte):
    """A copy between rows that are filled with a byte."""
    inner = padded(0, 16, 16)(tensor, 0)
    inner._base.view(torch.uint8).fill_(byte)
    return inner.copy_(tensor)


def run_among(call, byte):
    """Runs the call with that byte around its inputs, and with guards around its result."""
    inputs = {name: surrounded(tensor, byte) for name, tensor in call.tensors().items()}
    with ExitStack() as guards:
        outs = {name: guards.enter_context(guarded(x, 0)) for name, x in call.new_results().items()}
        result = call.decode(**inputs | outs)[0].clone()
    for name, tensor in call.tensors().items():
        assert tensor.contiguous().view(torch.uint8).equal(inputs[name].view(torch.uint8)), name
    return result


def assert_stays_in_bounds(call, draw, may_refuse):
    lists = call.lists()
    names = draw(st.lists(one(*lists), min_size=1, unique=True), "garbage in")
    seed, share = draw(SEEDS, "seed"), draw(one(0.5, 0.1, 1), "share")
    call = call.given(**{name: with_garbage(lists[name], seed, share) for name in names})
    try:
        first, second = run_among(call, 0), run_among(call, 0x3C)
    except ValueError as error:
        if may_refuse and ("request" in str(error) or "must start at 0" in str(error)):
            return
        raise
    # Requests whose query offsets overlap write the same rows, in any order.
    if QUERY_OFFSETS.isdisjoint(names):
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@each_family
def test_a_drawn_call(sweep_backend, examples, family):
    @examples(sweep_backend, share=0.5)
    def run(draw):
        call = draw_call(draw, family, sweep_backend)
        on_the_host = sweep_backend.name == "reference" or "kv_len_arr" in call.arguments
        assert_stays_in_bounds(call, draw, may_refuse=on_the_host)


@each_maker("dense", "aiter", "sparse", "prefill", "hygon", "asm", "varlen")
def test_one_kernel_on_a_gpu(gpu_backend, examples, make):
    """Triton's too, since the shapes stay."""
    call = make(gpu_backend.device, [300, 0, 70, 3, 129])
    examples(gpu_backend, share=0.3)(lambda draw: assert_stays_in_bounds(call, draw, False))


def test_a_plan_of_any_lengths_stays_within_the_batch(backend, examples):
    @examples(backend, share=0.5)
    def run(draw):
        b = draw(st.integers(1, 40))
        lengths = with_garbage(torch.zeros(b, dtype=torch.int32), draw(SEEDS), 1)
        plan, num_splits = mla.get_mla_metadata(lengths.to(backend.device), 16, 1)
        cuts = plan[:, :4].reshape(-1, 2).tolist()
        assert cuts == sorted(cuts)
        assert (cuts[0], cuts[-1]) == ([0, 0], [b, 0])
        assert b <= num_splits[-1] < b + len(plan)


def write_latents(cache, tokens, slots):
    mla.concat_and_cache_mla(tokens[:, :512], tokens[:, 512:], cache, slots, "auto", 1.0)


def write_pages(cache, tokens, slots):
    halves = tokens.view(-1, 2, 3, 96).unbind(1), cache.unflatten(2, (2, 3, 96)).unbind(2)
    mla.reshape_and_cache_flash(*halves[0], *halves[1], slots, "auto")


@pytest.mark.parametrize("write", [write_latents, write_pages])
def test_a_writer_stores_only_at_slots_of_its_cache(portable_backend, examples, write):
    like = {"dtype": torch.bfloat16, "device": portable_backend.device}

    @examples(portable_backend, share=0.5)
    def run(draw):
        slots = with_garbage(torch.arange(20, device=like["device"]), draw(SEEDS), 0.8)
        slots[:3] += 2**32
        expected = torch.zeros(48, 576, **like)
        expected[slots[(slots >= 0) & (slots < 48)]] = 1
        with guarded(torch.zeros(3, 16, 576, **like), 0) as cache:
            write(cache, torch.ones(20, 576, **like), slots)
            assert cache.flatten(0, 1).equal(expected)


def test_any_positions_and_table_give_a_slot_of_the_table_or_none(portable_backend, examples):
    @examples(portable_backend, share=0.5)
    def run(draw):
        positions, table = (
            with_garbage(torch.ones(shape, dtype=torch.int32), draw(SEEDS), 0.8)
            for shape in ((3, 1, 32), (3, 4))
        )
        pages = table.long().gather(1, (positions[:, 0].long() // 64).clamp(0, 3))[:, None]
        slots = pages * 64 + positions % 64
        valid = (positions >= 0) & (positions < 256) & (pages >= 0) & (slots < 2**31)
        given = [surrounded(x.to(portable_backend.device), 1) for x in (positions, table)]
        assert mla.topk_to_slots(*given, 64).tolist() == torch.where(valid, slots, -1).tolist()
