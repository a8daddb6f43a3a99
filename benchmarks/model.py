"""Times a decode step of DeepSeek-V3's first layers in transformers, stock and switched.

python -m benchmarks.model [--batch 8] [--context 16384] [--layers 3]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, DynamicCache

from flash_mla_rocm import flash_mla_with_kvcache, get_mla_metadata
from flash_mla_rocm.integrations.transformers import enable, mla
from flash_mla_rocm.integrations.transformers.cache import PAGE_SIZE, Storage, make_paged
from flash_mla_rocm.integrations.transformers.step import Step

from . import timing

DTYPE = torch.bfloat16
STOCK = ("sdpa", "eager")  # transformers' attention implementations; the faster one counts
_STEPS = 7
_HEAD_START_CYCLES = 4_000_000  # about 2 ms, in which the host launches what is to be timed
_MIB = 2**20


class Decoder:
    """A model with random weights, and the random latents of a context for each of its layers."""

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        config = AutoConfig.for_model(
            "deepseek_v3",
            num_hidden_layers=options.layers,
            first_k_dense_replace=options.layers,
            num_attention_heads=options.heads,
            num_key_value_heads=options.heads,
            hidden_size=options.hidden,
            intermediate_size=options.hidden * 18 // 7,
            max_position_embeddings=options.context + 1,
            vocab_size=256,
        )
        self.device, self.b, self.context = device, options.batch, options.context
        self.widths = [config.kv_lora_rank, config.qk_rope_head_dim]
        torch.manual_seed(0)
        with device:
            self.model = AutoModel.from_config(config, dtype=DTYPE).eval()
            shape = options.layers, self.b, self.context, sum(self.widths)
            self.latents = torch.randn(shape, dtype=DTYPE)
            self.ids = torch.randint(config.vocab_size, (self.b, 1))
            self.mask = torch.ones(self.b, self.context + 1, dtype=torch.long)

    def stock_cache(self) -> Any:
        cache = DynamicCache(config=self.model.config)
        for number, tokens in enumerate(self.latents):
            cache.update(*tokens[:, None].split(self.widths, dim=3), number)
        return cache

    def paged_cache(self) -> Any:
        cache = DynamicCache()
        make_paged(cache, len(self.latents), Storage("auto", DTYPE, self.latents.device))
        prompt = Step(cache, self.b, self.context, None)
        for layer, tokens in zip(self.model.layers, self.latents, strict=True):
            mla.store(layer.self_attn, prompt, *tokens.split(self.widths, dim=2))
        prompt.commit()
        return cache

    def step(self, cache: Any) -> Tensor:
        """Decodes a token, as `generate` would, and forgets it: every step has the same shapes."""
        result = self.model(self.ids, self.mask, past_key_values=cache, use_cache=True)
        cache.crop(-1)
        return result.last_hidden_state


def _wall_ms(call: Callable[[], object], device: torch.device) -> float:
    """The median time until the device has finished, after one call that compiles and loads."""
    seconds = []
    for _ in range(_STEPS + 1):
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]) * 1e3


def _gpu_us_inside(step: Callable[[], object], function: str) -> float:
    """The GPU's time for one of the integration's functions, as the mean over a step's layers."""
    original, marks = getattr(mla, function), []

    def timed(*args: Any) -> Any:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        result = original(*args)
        end.record()
        marks.append((start, end))
        return result

    with mock.patch.object(mla, function, timed):
        for _ in range(_STEPS):
            step()
    torch.cuda.synchronize()
    ms = torch.tensor([start.elapsed_time(end) for start, end in marks])
    return float(ms.view(_STEPS, -1).mean(1).median()) * 1e3


def _bare_calls(decoder: Decoder, cache: Any) -> list[Callable[[], Tensor]]:
    """The library's own planned call over each layer's pages, as the other benchmarks time it."""
    step, heads = Step(cache, decoder.b, 1, None), decoder.model.config.num_attention_heads
    q = torch.randn(decoder.b, 1, heads, sum(decoder.widths), dtype=DTYPE, device=decoder.device)
    rest = step.block_table, step.lengths, decoder.widths[0]
    plan = get_mla_metadata(step.lengths, heads, 1)

    def attend(layer: Any) -> Tensor:
        pages = layer.buffers["latents"].view(-1, PAGE_SIZE, 1, q.shape[3])
        return flash_mla_with_kvcache(q, pages, *rest, *plan, causal=True)[0]

    return [partial(attend, layer) for layer in cache.layers]


def _addresses(cache: Any) -> list[int]:
    return [x.data_ptr() for layer in cache.layers for x in layer.buffers.values()]


def _peak_mib(step: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / _MIB


def _time_stock(decoder: Decoder) -> tuple[float, Tensor]:
    """The best milliseconds for a step, and its result."""
    step, times = partial(decoder.step, decoder.stock_cache()), []
    for name in STOCK:
        decoder.model.set_attn_implementation(name)
        times.append(_wall_ms(step, decoder.device))
        memory = f", {_peak_mib(step):.0f} MiB at its peak" if decoder.device.type == "cuda" else ""
        print(f"stock step, {name}: {times[-1]:.2f} ms{memory}", flush=True)
    return min(times), step().float()


def _report_attention(decoder: Decoder, cache: Any) -> None:
    step = partial(decoder.step, cache)
    layer = decoder.latents[0].nbytes / _MIB
    print(f"our step's peak: {_peak_mib(step):.0f} MiB; one layer's cache: {layer:.0f} MiB")
    bare = timing.time_in_turns({"bare": _bare_calls(decoder, cache)})["bare"]
    print(f"bare kernel: {bare:.1f} us a layer")
    for what, function in (("attention", "attend"), ("with its absorbed projections", "absorbed")):
        us = _gpu_us_inside(step, function)
        print(f"{what}: {us:.1f} us a layer, {us / bare:.2f}x the bare kernel")


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"batch": 8, "context": 16384, "layers": 3, "heads": 128, "hidden": 7168}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if min(vars(options).values()) < 1:
        parser.error("every size must be at least 1")
    on_gpu = torch.cuda.is_available()
    decoder = Decoder(options, torch.device("cuda" if on_gpu else "cpu"))
    shape = ", ".join(f"{name} {size}" for name, size in vars(options).items())
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}: {shape}")

    stock_ms, expected = _time_stock(decoder)
    enable(decoder.model)
    cache = decoder.paged_cache()
    addresses = _addresses(cache)
    ms = _wall_ms(partial(decoder.step, cache), decoder.device)
    print(f"our step: {ms:.2f} ms, {stock_ms / ms:.1f}x as fast")
    difference = (decoder.step(cache) - expected).norm() / expected.norm()
    print(f"relative difference from the stock result: {difference:.1e}")
    print(f"the cache stayed in place: {_addresses(cache) == addresses}")
    if on_gpu:
        _report_attention(decoder, cache)


if __name__ == "__main__":
    main()
