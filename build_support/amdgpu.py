"""Reads clang's report on what each AMD kernel uses."""

import re
from typing import NamedTuple


class Kernel(NamedTuple):
    name: str  # mangled
    vector_registers: int  # VGPRs and AGPRs, which share 512 to a lane
    lds_bytes: int
    occupancy: int  # waves to a SIMD
    scratch_bytes: int  # to a lane
    spills: int  # vector registers to scratch, and scalar ones to lanes


def kernels(report: str) -> list[Kernel]:
    """One entry for each kernel and target. A figure that is missing raises a KeyError."""
    found = []
    for section in report.split("remark: Function Name: ")[1:]:
        lines = re.findall(r"remark: +([A-Z][\w ]+?)(?: \[\S+\])?: (\d+)", section)
        figures = {label: int(value) for label, value in lines}
        found.append(
            Kernel(
                section.split()[0],
                figures["VGPRs"] + figures["AGPRs"],
                figures["LDS Size"],
                figures["Occupancy"],
                figures["ScratchSize"],
                figures["VGPRs Spill"] + figures["SGPRs Spill"],
            )
        )
    return found


def faults(report: str) -> list[str]:
    """One line for each kernel that spills or has a stack. Too much LDS does not compile."""
    return [
        f"{kernel.name}: {kernel.spills} spills, {kernel.scratch_bytes} bytes of scratch"
        for kernel in kernels(report)
        if kernel.spills or kernel.scratch_bytes
    ]
