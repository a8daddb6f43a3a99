"""Executes calls on the emulator, and prints the kernels that each reached."""

import argparse
import fnmatch
import importlib
import sys
import time
import traceback

import pytest

from build_support import BuildError
from flash_mla_rocm import use_backend

from . import binary, counts, gpu, suite
from .kernel import LDS_BYTES
from .toolchain import built_extension

STAND_INS = {"native": ".runtime", "triton": ".driver"}


def passes(call):
    counts.launches.clear()
    try:
        call()
        assert counts.launches, "no kernel ran on the emulator"
        spilling = {launch.kernel for launch in counts.launches if launch.scratch_bytes}
        assert not spilling, f"kernels that spill: {spilling}"
    except (Exception, pytest.fail.Exception):
        traceback.print_exc()
        return False
    return True


def kernels_built(arch):
    return set(map(binary.demangled, binary.code_objects(built_extension(arch), arch)))


def run_calls(arch, backend, names):
    from .calls import CALLS  # only now, since the tests that it uses look at the hardware

    known = CALLS["native"] | CALLS["triton"]
    if unknown := [name for name in names if not fnmatch.filter(known, name)]:
        return f"error: there is no case {unknown[0]}, but: {' '.join(known)}"
    chosen = [each for name in names or "*" for each in fnmatch.filter(CALLS[backend], name)]
    status, reached = 0, set()
    for name in chosen:
        start = time.process_time()
        with use_backend(backend):
            passed = passes(CALLS[backend][name])
        status |= not passed
        reached |= {launch.kernel for launch in counts.launches}
        kernels = sorted({launch.kernel.partition("<")[0] for launch in counts.launches})
        outcome = f"{'ok' if passed else 'FAILED':7}{time.process_time() - start:4.0f} s"
        print(f"{arch} {backend} {name:30} {outcome}  {' '.join(kernels)}", flush=True)
    if backend == "native" and not names and (missed := kernels_built(arch) - reached):
        return f"error: no case executes {', '.join(sorted(missed))}"
    return status


def main():
    parser = argparse.ArgumentParser("python -m tests.cdna", description=__doc__)
    parser.add_argument("arch", choices=LDS_BYTES)
    parser.add_argument(
        "cases", nargs="*", help="names or patterns, such as 'count-*' (default: all)"
    )
    parser.add_argument("--backend", choices=STAND_INS, default="triton")
    parser.add_argument(
        "--suite",
        nargs=argparse.REMAINDER,
        help="runs ordinary tests instead, chosen by pytest's arguments (default: the faults)",
    )
    args = parser.parse_intermixed_args() if "--suite" not in sys.argv else parser.parse_args()
    gpu.pretend(args.arch)
    try:
        importlib.import_module(STAND_INS[args.backend], __package__).install(args.arch)
    except BuildError as error:
        return f"error: {error}"
    if args.suite is not None:
        return suite.run(args.backend, args.suite)
    return run_calls(args.arch, args.backend, args.cases)


if __name__ == "__main__":
    sys.exit(main())
