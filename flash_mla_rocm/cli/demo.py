"""One decode step through a DeepSeek-V3-shaped layer, checked against plain attention and timed."""

import random
import time
from collections.abc import Callable

import torch
from torch import Tensor

from .. import flash_mla_with_kvcache, get_mla_metadata
from .info import chosen_backend, decode_params, device_name, show
from .layer import HEADS, HIDDEN, LATENT, PAGE_SIZE, ROPE, SCALE, AttentionLayer

# The query, the weights of the softmax and the result are each rounded to bfloat16, which costs
# about 1.7e-3 a time; together, sqrt(3) times that.
ERROR_LIMIT = 5e-3

_TIMED_SECONDS = 0.2


def demo(device: torch.device, batch: int, longest: int) -> bool:
    """Prints what ran, its error and its speed. Returns whether the error is within the limit."""
    draw = random.Random(0)
    sizes = [longest, *(draw.randint(1, longest) for _ in range(batch - 1))]
    show("layer", f"DeepSeek-V3 attention, seeded weights: {HEADS} heads, latent {LATENT} + {ROPE}")
    show("requests", f"{batch}, of {min(sizes):,} to {longest:,} tokens, in pages of {PAGE_SIZE}")
    show("device", device_name(device))

    generator = torch.Generator(device).manual_seed(0)
    layer = AttentionLayer(generator)
    entries, newest = [], []
    for size in sizes:
        hidden = torch.randn((size, HIDDEN), generator=generator, device=device)
        entries.append(layer.cache_entries(hidden).bfloat16())
        newest.append(hidden[-1].clone())
    cache, table = _paged(entries, draw)
    lengths = torch.tensor(sizes, dtype=torch.int32, device=device)
    query = layer.query(torch.stack(newest), lengths - 1)
    q = layer.absorb(query).bfloat16()
    show("backend", chosen_backend(decode_params(q, cache, table, lengths)))

    # A server plans once a step, and makes the decode call once a layer.
    plan, num_splits = get_mla_metadata(lengths, HEADS, 1)

    def decode() -> Tensor:
        return flash_mla_with_kvcache(q, cache, table, lengths, LATENT, plan, num_splits, SCALE)[0]

    ours, plain = layer.absorbed_output(decode()), layer.plain_output(query, entries)
    error = float((ours - plain).norm() / plain.norm())
    passed = error <= ERROR_LIMIT
    verdict = f"{'within' if passed else 'FAILED: over'} the limit of {ERROR_LIMIT:.0e}"
    show("error", f"{error:.1e} relative to plain float32 attention, {verdict}")

    seconds = seconds_per_call(decode, device, _TIMED_SECONDS)
    cache_bytes = sum(sizes) * (LATENT + ROPE) * cache.element_size()
    operations = 2 * sum(sizes) * HEADS * (LATENT + ROPE + LATENT)
    rates = f"{cache_bytes / seconds / 1e9:,.2f} GB/s, {operations / seconds / 1e12:,.2f} TFLOPS"
    show("speed", f"{seconds * 1e6:,.0f} us for one decode call: {rates}")
    return passed


def _paged(entries: list[Tensor], draw: random.Random) -> tuple[Tensor, Tensor]:
    """Scatters the requests over shuffled pages. Returns the cache and the block table."""
    counts = [-(-len(tokens) // PAGE_SIZE) for tokens in entries]
    free = draw.sample(range(sum(counts)), sum(counts))
    cache = entries[0].new_zeros((len(free), PAGE_SIZE, 1, LATENT + ROPE))
    table = torch.full((len(entries), max(counts)), -1, dtype=torch.int32, device=cache.device)
    for row, tokens, count in zip(table, entries, counts, strict=True):
        row[:count] = row.new_tensor([free.pop() for _ in range(count)])
        positions = torch.arange(len(tokens), device=cache.device)
        cache[row[positions // PAGE_SIZE].long(), positions % PAGE_SIZE, 0] = tokens
    return cache, table


def seconds_per_call(call: Callable[[], object], device: torch.device, least: float) -> float:
    """Doubles the run until it is long enough to time; the shorter runs warm the device up."""
    calls = 1
    while True:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elapsed = time.perf_counter() - start
        if elapsed >= least:
            return elapsed / calls
        calls *= 2
