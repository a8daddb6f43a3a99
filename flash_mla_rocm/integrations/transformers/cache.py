"""One layer's pages, in the form in which a transformers `Cache` holds a layer."""

from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

PAGE_SIZE = 64


class Storage(NamedTuple):
    """How a model's tokens are stored."""

    kv_format: str
    dtype: torch.dtype
    device: torch.device


class PagedLayer(CacheLayerMixin):
    """Buffers `[b, capacity, ...]`, so that each request owns a run of pages.

    transformers counts *columns*, which include padding. The pages hold only real tokens, and
    `real`, a boolean `[b, columns]` on the host, says which columns those are. It is NumPy's,
    which compares and counts it several times faster than torch, and wakes no threads.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.storage = storage
        self.reset()

    def reset(self) -> None:
        self.buffers: dict[str, Tensor] = {}
        self.real = np.empty((0, 0), dtype=bool)
        self.capacity = 0
        self.is_initialized = False

    def commit(self, real: np.ndarray, capacity: int) -> None:
        """Counts the tokens that a step wrote. Until then, the step can fail without harm."""
        self.real, self.capacity, self.is_initialized = real, capacity, True

    def pages(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The buffer of `shape = (b, capacity, ...)`, as `[pages, PAGE_SIZE, ...]`."""
        return self.reserve(name, shape, dtype).view(-1, PAGE_SIZE, *shape[2:])

    def capacity_for(self, columns: int) -> int:
        """Tokens for each request. It grows by an eighth to a quarter, so copies are rare."""
        if columns <= self.capacity:
            return self.capacity
        granule = max(4 * PAGE_SIZE, 1 << max(columns.bit_length() - 3, 0))
        return (columns // granule + 1) * granule

    def reserve(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The buffer of that name and shape, with all that it held for the cached columns."""
        old = self.buffers.get(name)
        if old is not None and old.shape == shape:
            return old
        with torch.inference_mode(False):  # a later step may be under no_grad alone
            new = torch.zeros(shape, dtype=dtype, device=self.storage.device)
        if old is not None and (columns := self.get_seq_length()):
            new[:, :columns] = old[:, :columns]
        self.buffers[name] = new
        return new

    def get_seq_length(self) -> int:
        return self.real.shape[1]

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers: a negative count removes columns, and a positive one keeps them."""
        if tokens_to_remove:
            self.real = self.real[:, :tokens_to_remove]

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.get_seq_length():
            rows = torch.as_tensor(indices)
            self.real = self.real[rows.cpu().numpy()]
            self.buffers = {name: x[rows.to(x.device)] for name, x in self.buffers.items()}

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.real)).repeat_interleave(repeats))

    def update(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            "past_key_values holds flash_mla_rocm's pages, which stock attention cannot read: "
            "start a new cache, or call enable(model) again"
        )

    lazy_initialization = update


def make_paged(cache: Cache, count: int, storage: Storage) -> None:
    """Gives an empty `DynamicCache` paged layers, in place, or checks those of a filled one."""
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "an offloaded" if getattr(cache, "offloading", False) else "a"
        raise ValueError(
            f"past_key_values must be a plain DynamicCache, got {kind} {type(cache).__name__}: "
            "leave cache_implementation unset"
        )
    if not cache.get_seq_length():
        cache.layers = [PagedLayer(storage) for _ in range(count)]
    elif not isinstance(cache.layers[0], PagedLayer):
        raise ValueError("past_key_values was filled by stock attention: start a new cache")
    elif (held := (len(cache.layers), cache.layers[0].storage)) != (count, storage):
        raise ValueError(
            f"past_key_values has {held[0]} layers of {held[1]}, but the model has {count} of "
            f"{storage}: start a new cache"
        )
