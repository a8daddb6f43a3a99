"""Compiles the Triton backend's launches for a GPU that need not be there.

`python -m tests.triton_compiler ARCH [usual]` prints a line of JSON for each kernel. It takes one
target a process, because Triton's lowering keeps state from the first.
"""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from flash_mla_rocm.device import Hardware

from .triton_calls import PROCESSORS, resized_calls, varied_calls


def is_pinned():
    """Whether Triton is the release whose machine code the budgets and the emulator know."""
    return any(
        each.version.startswith("3.6.") for each in importlib.metadata.distributions(name="triton")
    )


class AbsentGpu:
    """As much of a Triton driver as compiling takes."""

    def __init__(self, arch):
        from triton.backends.compiler import GPUTarget

        if arch.startswith("sm"):
            self.target = GPUTarget("cuda", int(arch[2:]), 32)
        else:
            self.target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)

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
            **launch.options(),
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


def amd_resources(kernel):
    labels = {"registers": r"\.vgpr_count:", "occupancy": "; Occupancy:"}
    text = kernel.asm["amdgcn"]
    found = {name: int(re.search(rf"{label} +(\d+)", text)[1]) for name, label in labels.items()}
    return found | {"warps": kernel.metadata.num_warps}


def compiled(*arguments):
    """What `main` prints, from a process of its own."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-m", "tests.triton_compiler", *arguments],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    return [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]


def main(arch, only_usual=None):
    import triton

    triton.runtime.driver.set_active(AbsentGpu(arch))
    resized = [("resized", params) for params in resized_calls()]
    spills = {}
    for label, params in [*resized, *(() if only_usual else varied_calls(arch).items())]:
        for kernel in compile_call(params, arch):
            if kernel.hash not in spills:
                spills[kernel.hash] = spilled_bytes(kernel)
            facts = {"shared": kernel.metadata.shared, "spilled": spills[kernel.hash]}
            if arch.startswith("gfx"):
                facts |= amd_resources(kernel)
            print(json.dumps({"call": label, "kernel": kernel.name, "hash": kernel.hash, **facts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
