"""`BatchAttention.run` as an operator, which finds its object's plan when the graph runs.

A new plan therefore compiles nothing, and a plan's variant needs no place in a graph.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import results
from ..tracing import traceable

__all__ = ["Findable", "is_compiling", "run"]

_living: WeakValueDictionary[int, Any] = WeakValueDictionary()


class Findable:
    """An object, or a copy of one, that an operator can find by its id."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        _living[id(self)] = self
        return self


def run(
    owner: Findable, out_dtype: torch.dtype, q: Tensor, kv_cache: Any, options: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    keys, values = (kv_cache, None) if isinstance(kv_cache, Tensor) else kv_cache
    return _batch_attention_run(id(owner), out_dtype, q, keys, values, *options)


# The compiler's own CUDA graphs would go on replaying the plan that they captured.
@traceable(results.BATCH, tags=[torch.Tag.cudagraph_unsafe])
def _batch_attention_run(
    owner: int,
    out_dtype: torch.dtype,  # the plan's, so that a change of it compiles again
    q: Tensor,
    keys: Tensor,  # without `values`, the whole cache
    values: Tensor | None,
    out: Tensor | None,
    lse: Tensor | None,
    k_scale: Tensor | float | None,
    v_scale: Tensor | float | None,
    logits_soft_cap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    kv_cache = keys if values is None else (keys, values)
    return _living[owner].run(q, kv_cache, out, lse, k_scale, v_scale, logits_soft_cap, sinks=sinks)
