"""Measures the fastest that this GPU reads memory and multiplies matrices."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from . import timing
from .results import Ceilings
from .workload import Calls, as_on

_READ_BYTES = 2**31
_SIDE = 8192


def _bf16_product(device: torch.device) -> Callable[[], Tensor]:
    # Random values: zeros draw less power, so they would run at a higher clock than attention can.
    left, right = torch.randn(2, _SIDE, _SIDE, dtype=torch.bfloat16, device=device)
    return partial(torch.mm, left, right.T)


def _fp8_product(device: torch.device) -> Callable[[], Tensor]:
    values = torch.randn(2, _SIDE, _SIDE, dtype=torch.bfloat16, device=device)
    left, right = values.to(as_on(device, torch.float8_e4m3fn))
    one = torch.ones((), dtype=torch.float32, device=device)
    product = partial(
        torch._scaled_mm, left, right.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
    )
    try:
        product()
    except (RuntimeError, ValueError) as error:  # this GPU does not multiply FP8
        warnings.warn(f"the fp8 rate is that of bf16: {error}", stacklevel=2)
        return _bf16_product(device)
    return product


# For each precision, a product of two square matrices of _SIDE.
PRODUCTS = {"bf16": _bf16_product, "fp8": _fp8_product}


def measure(device: torch.device, precisions: Iterable[str] = ("bf16",)) -> Ceilings:
    values = torch.randn(_READ_BYTES // 4, dtype=torch.float32, device=device)
    readers: dict[str, Calls] = {"torch read": [values.sum]}
    try:
        from .read_kernel import block_sums

        block_sums(values)
        readers["triton read"] = [partial(block_sums, values)]
    except Exception as error:  # no Triton, or no C compiler for its launcher
        warnings.warn(f"the bandwidth is torch.sum's, which may be low: {error}", stacklevel=2)
    products: dict[str, Calls] = {name: [PRODUCTS[name](device)] for name in sorted({*precisions})}
    us = timing.time_in_turns(readers | products)
    return Ceilings(
        gb_per_s=_READ_BYTES / min(us[name] for name in readers) / 1e3,
        tflops={name: 2 * _SIDE**3 / us[name] / 1e6 for name in products},
    )
