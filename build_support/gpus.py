"""Finds the GPUs of this machine by asking their drivers."""

import ctypes
from functools import cache
from pathlib import Path

_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


@cache
def _cuda_driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def cuda_driver_major() -> int | None:
    """The newest major release of CUDA whose programs run here; None without a driver."""
    driver, version = _cuda_driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000


def nvidia_gpus() -> list[str]:
    """One name such as "sm90" for each visible GPU."""
    driver, count = _cuda_driver(), ctypes.c_int()
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    names = []
    for index in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        names.append(f"sm{major.value}{minor.value}")
    return names


def amd_gpus(nodes: Path = _KFD_NODES) -> list[str]:
    """One name such as "gfx942" for each GPU."""
    names = []
    for path in sorted(nodes.glob("*/properties")):
        try:
            properties = dict(line.partition(" ")[::2] for line in path.read_text().splitlines())
        except OSError:  # a container may not read the GPUs that it was not given
            continue
        # Two decimal digits a field, so 90010 is gfx90a. A CPU's node has 0.
        if version := int(properties.get("gfx_target_version", 0)):
            names.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return names


def all_gpus() -> list[str]:
    return nvidia_gpus() + amd_gpus()
