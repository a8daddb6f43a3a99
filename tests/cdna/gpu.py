"""Makes the library take the CPU for an AMD GPU."""

import sys
from contextlib import contextmanager
from unittest import mock

import torch

from flash_mla_rocm import device

PROCESSORS = 4  # few, so that a workgroup of a small case still takes several steps
_current = [None]


def pretend(arch):
    """For the rest of the process."""
    real = device.hardware
    _current[0] = device.Hardware(f"emulated {arch}", arch, PROCESSORS)
    for name, module in list(sys.modules.items()):
        if name.startswith(("flash_mla_rocm", "tests")) and vars(module).get("hardware") is real:
            module.hardware = lambda _: current()


def current():
    return _current[0]


@contextmanager
def with_processors(count):
    with mock.patch(f"{__name__}._current", [current()._replace(processors=count)]):
        yield


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
