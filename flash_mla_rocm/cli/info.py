"""Says what was built, and what will run on a device."""

import importlib
import platform

import torch
from torch import Tensor

from .. import __version__, backends
from ..backends import native
from ..device import hardware
from ..formats import PLAIN_HALF, Cache
from ..params import MlaDecodeParams, sharing
from .layer import HEADS, LATENT, PAGE_SIZE, ROPE, SCALE


def show(label: str, text: str) -> None:
    print(f"{label:<12}{text}", flush=True)


def device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    gpu = hardware(device)
    return f"{device}, {gpu.name} ({gpu.arch}, {gpu.processors} processors)"


def decode_params(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> MlaDecodeParams:
    """A decode call as the backends see it, to ask them about."""
    b, s_q, heads, _ = q.shape
    return MlaDecodeParams(
        q=q,
        q_pe=None,
        cache=Cache(cache, PLAIN_HALF[cache.dtype]),
        block_table=table,
        lengths=lengths,
        scale=SCALE,
        causal=False,
        sharing=sharing(s_q * heads, 1, hardware(q.device).processors),
        plan=None,
        split=True,
        out=q.new_empty((b, s_q, heads, LATENT)),
        lse=q.new_empty((b, heads, s_q), dtype=torch.float32),
    )


def chosen_backend(params: MlaDecodeParams) -> str:
    name = backends.choose(params)
    return f"{name} ({backends.load(name).describe(params)})"


def why_not_here(backend: str, device: torch.device) -> str | None:
    return backends.load(backend).why_not(_sample(device, HEADS))


def show_setup(device: torch.device) -> None:
    show("version", __version__)
    show("python", platform.python_version())
    show("torch", _torch_version())
    show("triton", _triton_version())
    show("built for", ", ".join(native.built_for()) or "no native code")
    show("device", device_name(device))


def info(device: torch.device) -> None:
    show_setup(device)
    print(f"\nBackends, for DeepSeek-V3 decode in bfloat16 with pages of {PAGE_SIZE}:")
    for name in backends.NAMES:
        reason = why_not_here(name, device)
        show(name, f"cannot run: {reason}" if reason else "can run")

    print("\nWhat will run:")
    for heads in (HEADS // 8, HEADS):  # a model shared by eight GPUs, and a whole one
        show(f"{heads} heads", chosen_backend(_sample(device, heads)))


def _sample(device: torch.device, heads: int) -> MlaDecodeParams:
    q = torch.empty((1, 1, heads, LATENT + ROPE), dtype=torch.bfloat16, device=device)
    table = torch.zeros((1, 64), dtype=torch.int32, device=device)
    cache = q.new_empty((1, PAGE_SIZE, 1, LATENT + ROPE))
    return decode_params(q, cache, table, table.new_full((1,), table.shape[1] * PAGE_SIZE))


def _torch_version() -> str:
    if torch.version.hip:
        return f"{torch.__version__} (ROCm {torch.version.hip})"
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no GPU support"
    return f"{torch.__version__} ({build})"


def _triton_version() -> str:
    try:
        return importlib.import_module("triton").__version__
    except ImportError:
        return "not installed"
