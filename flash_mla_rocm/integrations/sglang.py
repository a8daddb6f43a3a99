"""The calls that differ in SGLang's build of FlashMLA. `install_as_flash_mla` serves them."""

from typing import Any

import torch
from torch import Tensor

from .. import checks, decode, prefill
from ..device import hardware
from ..formats import PACKED

__all__ = ["flash_mla_sparse_fwd", "flash_mla_with_kvcache"]

_V41 = {PACKED[name].token_bytes: name for name in ("v41", "v41_fp4")}
_SPLIT = {
    name + encoding: f"{name}_split{encoding}"
    for name in _V41.values()
    for encoding in ("", "_fnuz")
}
_E4M3FN_VIEWS = (torch.uint8, torch.int8, torch.float8_e4m3fn)
_EXTRA_CACHE_PLACE = 10  # among the arguments after k_cache


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    *args: Any,
    use_legacy: bool = False,
    kv_format: str | None = None,
    extra_kv_format: str | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`flash_mla_rocm.flash_mla_with_kvcache`, with `use_legacy`.

    A cache of 528 or 288 bytes a token is V4.1's unless a format says otherwise. `use_legacy`
    selects V4.1's split placement, and means nothing to other formats.
    """
    legacy = checks.flag("use_legacy", use_legacy)
    by_position = len(args) > _EXTRA_CACHE_PLACE
    extra = args[_EXTRA_CACHE_PLACE] if by_position else options.get("extra_k_cache")
    if extra_kv_format is None and _width(extra) == _width(k_cache):
        extra_kv_format = kv_format
    return decode.flash_mla_with_kvcache(
        q,
        k_cache,
        *args,
        kv_format=_format(k_cache, kv_format, legacy),
        extra_kv_format=_format(extra, extra_kv_format, legacy),
        **options,
    )


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    *args: Any,
    use_legacy: bool = False,
    kv_format: str | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`flash_mla_rocm.flash_mla_sparse_fwd`, with `use_legacy` as in decode."""
    kv_format = _format(kv, kv_format, checks.flag("use_legacy", use_legacy))
    return prefill.flash_mla_sparse_fwd(q, kv, *args, kv_format=kv_format, **options)


def _width(cache: object) -> int:
    return cache.shape[-1] if isinstance(cache, Tensor) and cache.ndim else 0


def _format(cache: Any, name: str | None, legacy: bool) -> str | None:
    if name is None and _width(cache) in _V41:
        # Where the bytes may be e4m3fnuz, the call must still ask for the format.
        if cache.dtype in _E4M3FN_VIEWS and hardware(cache.device).arch != "gfx942":
            name = _V41[_width(cache)]
    return _SPLIT.get(name.lower(), name) if legacy and isinstance(name, str) else name
