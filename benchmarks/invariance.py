"""Times the decode cases of 32 requests or more with and without `enable_batch_invariant`.

python -m benchmarks.invariance [--groups NAME ...] [--shape LABEL] [--backend triton]
"""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, partialmethod
from typing import Any
from unittest import mock

import torch

import flash_mla_rocm

from . import cases, timing
from .measure import relative_error
from .prefill import PrefillCase
from .workload import Case

SMALLEST_BATCH = 32
_ON: dict[str, Any] = {"enable_batch_invariant": True}


@contextmanager
def invariant_calls() -> Iterator[None]:
    """Inside the block, the calls that the workloads make are batch-invariant."""
    decode = partial(flash_mla_rocm.flash_mla_with_kvcache, **_ON)

    def quantized(*args: Any, k_scale: Any, kv_cache_dtype: str, **options: Any) -> Any:
        return decode(*args, descale_k=k_scale, kv_format=kv_cache_dtype, **options)

    attention = flash_mla_rocm.BatchAttention
    with (
        mock.patch.object(attention, "plan", partialmethod(attention.plan, **_ON)),
        mock.patch.multiple(
            flash_mla_rocm,
            flash_mla_with_kvcache=decode,
            flash_mla_with_kvcache_fp8=decode,
            flash_mla_with_kvcache_quantization=quantized,
            paged_attention=partial(flash_mla_rocm.paged_attention, **_ON),
            pa_fwd_asm=partial(flash_mla_rocm.pa_fwd_asm, **_ON),
        ),
    ):
        yield


def large_decodes(groups: Sequence[str]) -> list[Case]:
    chosen = (case for _, case in cases.select(groups) if not isinstance(case, PrefillCase))
    return [case for case in chosen if case.batch >= SMALLEST_BATCH]


def measure(case: Case, device: torch.device) -> tuple[float, float, float]:
    """The default call's microseconds, the invariant one's, and its error against float64."""
    work = case.build(device)
    graphs = {"default": timing.capture(work.ours())}
    with invariant_calls():
        graphs["invariant"] = timing.capture(work.ours())
    us = timing.time_captured(graphs)
    requests, exact = work.exact()
    error = relative_error(graphs["invariant"].output[requests], exact)
    return us["default"], us["invariant"], error


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--groups", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--shape", action="append", default=[], help="a case of your own")
    parser.add_argument("--backend", choices=("native", "triton"), help="force one")
    options = parser.parse_args(arguments)
    try:
        chosen = large_decodes(options.groups) if options.groups or not options.shape else []
        chosen += map(cases.parse, options.shape)
    except ValueError as error:
        parser.error(str(error))
    if not chosen:
        parser.error(f"those groups have no decode of {SMALLEST_BATCH} requests or more")
    if not torch.cuda.is_available():
        parser.error("measuring needs a GPU, and torch sees none")

    print(f"{torch.cuda.get_device_name()}\n")
    print("| Case | Default, µs | Invariant, µs | Cost | Error |\n| --- |" + " ---: |" * 4)
    ratios = []
    with flash_mla_rocm.use_backend(options.backend) if options.backend else nullcontext():
        for case in chosen:
            default, invariant, error_l2 = measure(case, torch.device("cuda"))
            ratios.append(invariant / default)
            figures = f"{default:.1f} | {invariant:.1f} | {ratios[-1] - 1:+.0%} | {error_l2:.1e}"
            print(f"| {case} | {figures} |", flush=True)
    print(f"| **geometric mean** | | | {statistics.geometric_mean(ratios) - 1:+.0%} | |")


if __name__ == "__main__":
    main()
