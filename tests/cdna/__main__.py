"""`python -m tests.cdna ARCH [CALL ...]` executes calls on the emulator, by default all of them."""

import sys
import traceback

import pytest

from flash_mla_rocm import use_backend

from .calls import CALLS
from .driver import Launcher, install
from .kernel import LDS_BYTES


def passes(name):
    Launcher.launched.clear()
    try:
        with use_backend("triton"):
            CALLS[name]()
        assert Launcher.launched, "no kernel ran on the emulator"
    except (Exception, pytest.fail.Exception):
        traceback.print_exc()
        return False
    return True


def main(arch=None, *names):
    if arch not in LDS_BYTES or not CALLS.keys() >= set(names):
        return f"{__doc__}\nARCH: {' '.join(LDS_BYTES)}\nCALL: {' '.join(CALLS)}"
    install(arch)
    status = 0
    for name in names or CALLS:
        passed = passes(name)
        status |= not passed
        kernels = " ".join(sorted(Launcher.launched))
        print(f"{arch} {name:26}{'ok' if passed else 'FAILED':8}{kernels}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
