"""What dispatch and scheduling need to know about a device."""

from functools import cache
from typing import NamedTuple

import torch

CDNA = ("gfx90a", "gfx942", "gfx950")  # the AMD GPUs that have native kernels

# Plans made off the GPU are shared out as for a small one.
_NOMINAL_PROCESSORS = 8


class Hardware(NamedTuple):
    name: str
    arch: str  # "sm90", "gfx942", or the device type where it is no GPU
    processors: int  # SMs or CUs


@cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type, device.type, _NOMINAL_PROCESSORS)
    gpu = torch.cuda.get_device_properties(device)
    # ROCm's torch also says "cuda", and gives CDNA the capability 9.x of Hopper.
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    return Hardware(gpu.name, arch, gpu.multi_processor_count)
