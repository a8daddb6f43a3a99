"""Decode calls cut into shards. As a program, it is one rank that runs them all.

python -m tests.distributed_cases RANK RANKS FOLDER
"""

import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from flash_mla_rocm import use_backend
from flash_mla_rocm.distributed import context_parallel_decode, local_positions

from . import triton_interpreter
from .cases import UNUSED_PAGE, Case, int32, make_case
from .quantized_cases import QuantizedCase, make_quantized
from .sparse_cases import make_sparse

LENGTHS = [130, 0, 1, 17, 66, 3]  # empty on every rank, on all but one, and shorter than a step


def dense(**shape):
    return make_case("cpu", LENGTHS, h_q=8, page_size=16, **shape)


def scaled():
    case = make_quantized("cpu", ("e4m3fn", "e4m3fn"), LENGTHS, h_q=8, s_q=3, causal=True)
    return case.but(k_scale=case.k_scale * torch.linspace(0.5, 1.5, len(LENGTHS)))


def sparse(name):
    case = make_sparse("cpu", name, b=4, s_q=2, h_q=8, topk=40).with_every_option()
    for selection in case.selections:
        selection.indices[0, 0] = -1
        selection.indices[0, 1, 1:] = -1
    return case


def averaging():
    """Each token holds its position, so a query that sees one too many or too few is far off."""
    return make_case("cpu", range(20), h_q=4, s_q=7, page_size=2, causal=True).averaging(
        lambda t: t
    )


# The whole call, and the interleave.
CASES = {
    "one query": (dense, 16),
    "no mask": (lambda: dense(s_q=3), 1),
    "causal by token": (lambda: dense(s_q=4, causal=True), 1),
    "causal by page": (lambda: dense(s_q=2, causal=True, dtype=torch.float16), 16),
    "causal on one rank": (lambda: dense(s_q=3, causal=True), 1000),
    "causal over many pages": (averaging, 3),
    "fp8 with a scale for each request": (scaled, 8),
    "sparse": (lambda: sparse("bf16"), 1),
    "sparse packed": (lambda: sparse("v4"), 64),
}
INTERPRETED = ("causal by page", "sparse")


def dense_shard(case, interleave, rank, ranks):
    """The tokens of one rank in a cache of their own, with NaN elsewhere."""
    page_size, stored = case.cache.shape[1], case.cache.view(torch.uint8)
    pages, table = [], torch.full_like(case.table, UNUSED_PAGE)
    for request, length in enumerate(case.lengths.tolist()):
        mine = [p for p in range(length) if p // interleave % ranks == rank]
        for place, position in enumerate(mine):
            if place % page_size == 0:
                table[request, place // page_size] = len(pages)
                pages.append(torch.full_like(stored[0], 0xFF))
            page = case.table[request, position // page_size]
            pages[-1][place % page_size] = stored[page, position % page_size]
    cache = torch.stack(pages) if pages else stored[:0]
    return {"k_cache": cache.view(case.cache.dtype), "block_table": table}


def shard(case, interleave, rank, ranks):
    """The keywords of `context_parallel_decode` for one rank."""
    arguments = case.arguments()
    del arguments["tile_scheduler_metadata"], arguments["num_splits"]
    if isinstance(case, QuantizedCase):
        arguments |= {"descale_q": case.q_scale, "descale_k": case.k_scale}
    if isinstance(case, Case):
        return arguments | dense_shard(case, interleave, rank, ranks) | {"interleave": interleave}
    for name in ("indices", "extra_indices_in_kvcache"):
        slots = arguments[name]
        arguments[name] = slots.masked_fill(slots // interleave % ranks != rank, -1)
    return arguments


def bytes_received(arguments, scatter_heads):
    """From the other ranks, in the one collective of a call."""
    name = "all_to_all_single" if scatter_heads else "all_gather"
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as collective:
        context_parallel_decode(**arguments, scatter_heads=scatter_heads)
    (call,) = collective.call_args_list
    return sum(message.nbytes for message in call.args[0][1:])


def refusal(**arguments):
    try:
        context_parallel_decode(**arguments)
    except (TypeError, ValueError) as error:
        return str(error)


def run_rank(rank, ranks):
    results = {}
    for name, (make, interleave) in CASES.items():
        arguments = shard(make(), interleave, rank, ranks)
        for scatter in (False, True):
            results[name, scatter] = context_parallel_decode(**arguments, scatter_heads=scatter)
        if name in INTERPRETED and "triton" in sys.modules:
            with use_backend("triton"):
                results[name, "triton"] = context_parallel_decode(**arguments)

    case = dense(s_q=2, causal=True)
    arguments = shard(case, 1, rank, ranks)
    results["bytes"] = [bytes_received(arguments, scatter) for scatter in (False, True)]
    results["positions"] = local_positions(int32(range(-2, 50), "cpu"), 3)
    results["no requests"] = context_parallel_decode(
        **shard(case.requests(slice(0)), 1, rank, ranks)
    )
    results["refusals"] = [
        refusal(**arguments | changes)
        for changes in (
            {"interleave": None},
            {"q": case.q[:, :, :3], "scatter_heads": True},
            {"out": case.nan_out()},
            {"attn_sink": torch.zeros(3)},
            {"block_table": case.table[:, :0]},
        )
    ]

    if "triton" in sys.modules:
        lengths = case.lengths.clone()
        lengths[2] = 10_000
        with use_backend("triton"):
            results["too long"] = context_parallel_decode(**arguments | {"cache_seqlens": lengths})

    pairs = [dist.new_group([first, first + 1]) for first in range(0, ranks, 2)]
    results["pairs"] = context_parallel_decode(
        **shard(case, 1, rank % 2, 2), group=pairs[rank // 2]
    )
    return results


def main(rank, ranks, folder):
    triton_interpreter.install()
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(seconds=120), world_size=ranks, rank=rank
    )
    torch.save(run_rank(rank, ranks), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
