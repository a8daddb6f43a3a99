"""Decodes requests whose cache is spread over several processes, and checks against one device.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m examples.context_parallel

It uses a GPU for each process if there are enough, and otherwise the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor

import flash_mla_rocm as mla
from flash_mla_rocm.distributed import context_parallel_decode, local_positions

PAGE_SIZE = INTERLEAVE = 64
LENGTHS = (700, 129, 40)  # the shortest lies on rank 0 alone
QUERIES, HEADS, TOPK = 2, 16, 32


def paged(tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """A cache and its table, with `tokens [b, n, 576]` at `positions [b, n]`, unless -1."""
    b, pages = len(tokens), int(positions.max()) // PAGE_SIZE + 1
    table = torch.arange(b * pages, dtype=torch.int32, device=tokens.device).view(b, pages)
    cache = tokens.new_zeros(b * pages, PAGE_SIZE, 1, 576)
    slots = mla.topk_to_slots(positions[:, None], table, PAGE_SIZE).flatten()
    latent, rope = tokens.flatten(0, 1).split([512, 64], dim=1)
    mla.concat_and_cache_mla(latent, rope, cache, slots, "auto", None)
    return cache, table


def report(name: str, result: Tensor, expected: Tensor) -> None:
    error = float((result.float() - expected.float()).norm() / expected.float().norm())
    if not error < 5e-3:
        raise SystemExit(f"{name}: rank {dist.get_rank()} is off by {error:.1e}")
    if dist.get_rank() == 0:
        print(f"{name}: {dist.get_world_size()} ranks differ from one device by {error:.1e}")


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    torch.manual_seed(0)  # every rank makes the same requests
    b, longest = len(LENGTHS), max(LENGTHS)
    q = torch.randn(b, QUERIES, HEADS, 576).to(device, torch.bfloat16)
    tokens = torch.randn(b, longest, 576).to(device, torch.bfloat16)
    lengths = torch.tensor(LENGTHS, dtype=torch.int32, device=device)
    positions = torch.arange(longest, device=device).expand(b, longest)
    cache, table = paged(tokens, local_positions(positions, INTERLEAVE))
    whole_cache, whole_table = paged(tokens, positions)  # only for the comparison

    out, _ = context_parallel_decode(
        q, cache, table, lengths, 512, interleave=INTERLEAVE, causal=True
    )
    expected, _ = mla.flash_mla_with_kvcache(
        q, whole_cache, whole_table, lengths, 512, *mla.get_mla_metadata(), causal=True
    )
    report("dense", out, expected)

    chosen = torch.randint(longest, (b, QUERIES, TOPK)).to(device) % lengths[:, None, None]
    sink = torch.randn(HEADS).to(device)
    slots = mla.topk_to_slots(local_positions(chosen, INTERLEAVE), table, PAGE_SIZE)
    out, _ = context_parallel_decode(q, cache, None, None, 512, indices=slots, attn_sink=sink)
    slots = mla.topk_to_slots(chosen, whole_table, PAGE_SIZE)
    expected, _ = mla.flash_mla_with_kvcache(
        q, whole_cache, None, None, 512, *mla.get_mla_metadata(), indices=slots, attn_sink=sink
    )
    report("sparse", out, expected)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
