"""The Triton kernels compile, as the backend launches them, for GPUs that need not be here."""

from collections import defaultdict

import pytest

from .cdna.toolchain import llvm_tool, why_no_tools
from .triton_calls import varied_calls
from .triton_compiler import compiled, is_pinned

triton = pytest.importorskip("triton", reason="needs Triton")
pytestmark = pytest.mark.compile

# The most shared memory that a block may have, in KiB. Triton checks only when it loads a kernel.
CDNA, RDNA = {"gfx90a": 64, "gfx942": 64, "gfx950": 160}, {"gfx1100": 64, "gfx1201": 64}
SHARED_KIB = CDNA | RDNA | {"sm80": 163, "sm90": 227, "sm100": 227, "sm120": 99}
ALLOWED_SPILL = 64  # bytes a thread


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_kernels_compile_once_and_fit(arch, monkeypatch):
    if arch.startswith("gfx") and triton.__version__.startswith("3.4."):  # it brings no linker
        if reason := why_no_tools():
            pytest.skip(reason)
        monkeypatch.setenv("TRITON_HIP_LLD_PATH", str(llvm_tool("ld.lld")))
    kernels = compiled(arch)
    assert {kernel["call"] for kernel in kernels} == {*varied_calls(arch), "resized"}
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KIB[arch] * 1024] == []

    extras = {kernel["hash"] for kernel in kernels if kernel["call"].startswith("variant")}
    assert len(extras) <= 1, "other extras compiled a variant again"

    usual = [kernel for kernel in kernels if kernel["call"] == "resized"]
    if is_pinned() and arch in CDNA:
        assert [kernel for kernel in kernels if kernel["spilled"]] == []
    elif is_pinned() and arch not in RDNA:  # whose registers cannot hold 16 queries of 576 channels
        assert [kernel for kernel in usual if kernel["spilled"] > ALLOWED_SPILL] == []
    variants = defaultdict(set)
    for kernel in usual:
        variants[kernel["kernel"]].add(kernel["hash"])
    assert {name: len(hashes) for name, hashes in variants.items()} == {
        "schedule_kernel": 1,
        "mla_decode_kernel": 1,
        "combine_kernel": 2,  # for MLA, and for the narrower values of the paged call
        "sparse_kernel": 1,
        "paged_kernel": 1,
        "write_pages_kernel": 1,
        "write_cache_kernel": 1,
        "read_cache_kernel": 1,
        "topk_to_slots_kernel": 1,
        "merge_kernel": 1,
    }, "a new size, or an optional vector, compiled a kernel again"
