"""Finds FlashMLA, FlashAttention-3 and AITER, and gives each one interface from any source."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

FLASH_MLA = "FlashMLA"
FLASH_MLA_FP8 = "FlashMLA FP8"  # a library of its own, whose times count as FlashMLA's
FA3 = "FA3"
AITER = "AITER"
PLAIN = "PyTorch"
OUR_BF16, OUR_NHD = OUR_OWN = "our bf16", "our NHD"  # no peers: their cases are in no mean


class FlashMlaOps:
    """The `flash_mla` package's calls, on the bare operators that vLLM builds from it."""

    def __init__(self, ops: Any) -> None:
        self._dense_decode = ops.dense_decode_fwd.default
        self._ops = ops  # older builds lack the sparse operators

    def get_mla_metadata(self, *_: object) -> tuple[SimpleNamespace, None]:
        return SimpleNamespace(plan=None, num_splits=None), None

    def flash_mla_with_kvcache(
        self,
        q: Tensor,
        cache: Tensor,
        table: Tensor | None,
        lengths: Tensor | None,
        d_v: int,
        held: SimpleNamespace,
        _: None,
        *,
        softmax_scale: float,
        causal: bool,
        is_fp8_kvcache: bool = False,
        indices: Tensor | None = None,
        extra_k_cache: Tensor | None = None,
        extra_indices_in_kvcache: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        # Given no plan, an operator makes one.
        plan = held.plan, held.num_splits
        if indices is None:
            # The last argument is an optional output.
            results = self._dense_decode(
                q, cache, d_v, lengths, table, softmax_scale, causal, *plan, None
            )
        else:
            assert is_fp8_kvcache and not causal
            # No topk_length, no sink; and no extra_topk_length.
            main = cache, indices, None, None
            extra = extra_k_cache, extra_indices_in_kvcache, None
            results = self._ops.sparse_decode_fwd(q, *main, *plan, *extra, d_v, softmax_scale, None)
        out, lse, held.plan, held.num_splits = results
        return out, lse

    def flash_mla_sparse_fwd(
        self, q: Tensor, cache: Tensor, indices: Tensor, sm_scale: float, d_v: int
    ) -> list[Tensor]:
        # No sink, no topk_length and no output.
        return self._ops.sparse_prefill_fwd(q, cache, indices, sm_scale, d_v, None, None, None)


class FlashMlaFp8Ops:
    """vLLM's two calls for dense FP8 decode, on their bare operators."""

    def __init__(self, ops: Any) -> None:
        self.get_mla_metadata_dense_fp8 = ops.get_mla_decoding_metadata_dense_fp8.default
        self._decode = ops.fwd_kvcache_mla_fp8.default

    def flash_mla_with_kvcache_fp8(
        self,
        q: Tensor,
        cache: Tensor,
        table: Tensor,
        lengths: Tensor,
        d_v: int,
        *plan: Tensor,
        softmax_scale: float,
        causal: bool,
        descale_q: Tensor,
        descale_k: Tensor,
    ) -> list[Tensor]:
        return self._decode(
            q, cache, d_v, lengths, table, softmax_scale, causal, *plan, descale_q, descale_k
        )


class Fa3Ops:
    """The `flash_attn_interface` package's calls, on the bare operators that vLLM builds."""

    def __init__(self, ops: Any) -> None:
        everywhere = {"window_size_left": -1, "window_size_right": -1, "sm_margin": 0}
        self._plan = _with_defaults(
            ops.get_scheduler_metadata.default, max_seqlen_k_new=0, has_softcap=False, **everywhere
        )
        self._attend = _with_defaults(
            ops.fwd.default,
            softcap=0.0,
            is_rotary_interleaved=True,
            cp_world_size=1,
            cp_rank=0,
            **everywhere,
        )

    def get_scheduler_metadata(
        self,
        *,
        num_heads_q: int,
        num_heads_kv: int,
        cache_seqlens: Tensor,
        causal: bool,
        **same: Any,
    ) -> Tensor:
        return self._plan(
            num_heads=num_heads_q,
            num_heads_k=num_heads_kv,
            seqused_k=cache_seqlens,
            is_causal=causal,
            **same,
        )

    def flash_attn_with_kvcache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        qv: Tensor | None = None,
        cache_seqlens: Tensor,
        page_table: Tensor,
        causal: bool,
        **same: Any,
    ) -> Tensor:
        return self._attend(
            q=q,
            k=k,
            v=v,
            q_v=qv,
            seqused_k=cache_seqlens,
            max_seqlen_k=page_table.shape[1] * k.shape[1],
            page_table=page_table,
            is_causal=causal,
            **same,
        )[0]


def _with_defaults(op: Any, **defaults: object) -> Callable[..., Any]:
    """`op` by keyword, with None for the arguments that neither `defaults` nor the call gives."""
    return partial(op, **{arg.name: defaults.get(arg.name) for arg in op._schema.arguments})


@dataclass
class Peers:
    """Each of `libraries` offers the Python calls of the project that it is named for."""

    libraries: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # where each came from, or why not


# Each peer's package, the operator library that vLLM makes of it, and the adapter between them.
_SOURCES = {
    FLASH_MLA: ("flash_mla", "_flashmla_C", FlashMlaOps),
    FLASH_MLA_FP8: (None, "_flashmla_extension_C", FlashMlaFp8Ops),
    FA3: ("flash_attn_interface", "_vllm_fa3_C", Fa3Ops),
}


def find(folder: Path | str | None = None) -> Peers:
    """Takes each peer from `folder`, else from its own package, else from an installed vLLM."""
    peers = Peers()
    for name in [*_SOURCES, AITER] if torch.version.hip else _SOURCES:
        peers.origins[name] = "not found"
        for origin, load in _candidates(name, folder):
            try:
                peers.libraries[name] = load()
            except Exception as error:  # importing runs foreign code, which may raise anything
                peers.origins[name] = f"{origin} did not load: {error.__cause__ or error}"
            else:
                peers.origins[name] = origin
                break
    return peers


def check_folder(folder: Path) -> None:
    """Refuses a folder with no peer in it, which would silently become a race with PyTorch."""
    stems = [stem for _, stem, _ in _SOURCES.values()]
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    if not any(_libraries(folder, stem) for stem in stems):
        raise ValueError(f"{folder} holds no {' or '.join(f'{stem}*.so' for stem in stems)}")


def _libraries(folder: Path | str, stem: str) -> list[Path]:
    return sorted(Path(folder).rglob(f"{stem}*.so"))


def _aiter() -> SimpleNamespace:
    decode = importlib.import_module("aiter.mla").mla_decode_fwd
    return SimpleNamespace(
        mla_decode_fwd=decode, pa_fwd_asm=importlib.import_module("aiter").pa_fwd_asm
    )


def _candidates(name: str, folder: Path | str | None) -> Iterator[tuple[str, Callable[[], Any]]]:
    if name == AITER:
        if importlib.util.find_spec("aiter"):
            yield "package aiter", _aiter
        return
    package, stem, adapter = _SOURCES[name]

    def load(path: Path) -> Any:
        torch.ops.load_library(str(path))
        return adapter(getattr(torch.ops, stem))

    for path in _libraries(folder, stem) if folder else []:
        yield path.name, partial(load, path)
    if package and importlib.util.find_spec(package):
        yield f"package {package}", partial(importlib.import_module, package)
    vllm = importlib.util.find_spec("vllm")  # importing it would take many seconds
    for root in (vllm and vllm.submodule_search_locations) or []:
        for path in _libraries(root, stem):
            yield f"vllm's {path.name}", partial(load, path)
