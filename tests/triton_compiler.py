"""Compiles the Triton backend's launches for a GPU that need not be there.

`python -m tests.triton_compiler ARCH` prints a line of JSON for each kernel. It takes one target a
process, because Triton's lowering keeps state from the first.
"""

import json
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

import torch

from flash_mla_rocm.device import Hardware
from flash_mla_rocm.formats import PLAIN_HALF, Cache
from flash_mla_rocm.params import PLAN_COLUMNS, MlaDecodeParams, ScheduleParams, sharing

PROCESSORS = 132


class Case(NamedTuple):
    heads: int = 16
    d: int = 576
    d_v: int = 512
    page_size: int = 64
    dtype: torch.dtype = torch.bfloat16


def decode_params(case, b=3, columns=5, pages=7, s_q=1, processors=PROCESSORS):
    """A call with these shapes and uninitialised tensors."""
    cut = sharing(s_q * case.heads, 1, processors)
    return MlaDecodeParams(
        q=torch.empty(b, s_q, case.heads, case.d, dtype=case.dtype),
        q_pe=None,
        cache=Cache(
            torch.empty(pages, case.page_size, 1, case.d, dtype=case.dtype), PLAIN_HALF[case.dtype]
        ),
        block_table=torch.empty(b, columns, dtype=torch.int32),
        lengths=torch.empty(b, dtype=torch.int32),
        scale=0.1,
        causal=True,
        sharing=cut,
        plan=torch.empty(cut.parts, PLAN_COLUMNS, dtype=torch.int32),
        split=True,
        out=torch.empty(b, s_q, case.heads, case.d_v, dtype=case.dtype),
        lse=torch.empty(b, case.heads, s_q, dtype=torch.float32),
    )


def schedule_params(call):
    num_splits = call.lengths.new_empty(len(call.lengths) + 1)
    return ScheduleParams(call.lengths, call.sharing, call.plan, num_splits)


class AbsentGpu:
    """As much of a Triton driver as compiling takes."""

    def __init__(self, arch):
        from triton.backends.compiler import GPUTarget

        if arch.startswith("sm"):
            self.target = GPUTarget("cuda", int(arch[2:]), 32)
        else:
            self.target = GPUTarget("hip", arch, 64)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_call(params, arch):
    """The compiled kernels of a call, found by the same path as in a real launch."""
    from flash_mla_rocm.backends.triton.launch import launches

    return [
        launch.kernel.run(
            *launch.arguments,
            grid=(launch.programs,),
            warmup=True,
            num_warps=launch.warps,
            num_stages=launch.stages,
        )
        for launch in launches(params, Hardware(arch, arch, PROCESSORS))
    ]


def spilled_bytes(kernel):
    """The stack that a thread needs for what does not fit its registers."""
    if "amdgcn" in kernel.asm:
        return int(re.search(r"; ScratchSize: (\d+)", kernel.asm["amdgcn"])[1])
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def cases(arch):
    """Between them: each of the target's tiles, both kinds of page lookup, and masked widths."""
    served = [Case(), Case(heads=128, page_size=1, dtype=torch.float16)]
    odd = [Case(heads=20, d=100, d_v=72, page_size=48), Case(heads=4, d=576, d_v=576)]
    more = [Case(heads=32, d=512), Case(heads=128), Case(heads=48, d=288, d_v=256, page_size=16)]
    return served + odd + (more if arch == "sm90" else [])


def main(arch):
    import triton

    triton.runtime.driver.set_active(AbsentGpu(arch))

    def report(label, params):
        for kernel in compile_call(params, arch):
            facts = {"shared": kernel.metadata.shared, "spilled": spilled_bytes(kernel)}
            print(json.dumps({"call": label, "kernel": kernel.name, "hash": kernel.hash, **facts}))

    for case in cases(arch):
        report(repr(case), decode_params(case))
    # Around the values on which Triton specialises: 1, multiples of 16, and aligned pointers.
    for size in (0, 1, 16, 37):
        call = decode_params(Case(), b=max(size, 1), columns=size, pages=size)
        lengths = call.lengths.new_empty(len(call.lengths) + size)[size:]
        call = call._replace(lengths=lengths, plan=None if size == 1 else call.plan)
        report("resized", call._replace(split=size != 16, causal=size != 37, scale=float(size)))
        report("resized", schedule_params(decode_params(Case(), b=size)))


if __name__ == "__main__":
    main(sys.argv[1])
