"""Runs the ordinary tests of the backends on the emulator, as far as their cases are small."""

from pathlib import Path
from unittest import mock

import pytest

from flash_mla_rocm import caches
from flash_mla_rocm.device import Hardware

from . import faults

# The fixtures of tests/conftest.py whose tests also run on a CPU.
_SMALL = {"backend", "kernel_backend", "portable_backend", "sweep_backend", "cpu_backend"}


class Selection:
    """A pytest plugin. It gives one backend to the tests that take one, and drops the others."""

    def __init__(self, backend, only_faults):
        self.backend, self.only_faults = backend, only_faults

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc):
        for name in _SMALL.intersection(metafunc.fixturenames):
            only = pytest.mark.parametrize(name, [self.backend], indirect=True)
            metafunc.definition.add_marker(only)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if _SMALL.intersection(item.fixturenames)]
        if self.only_faults:
            # Triton would compile again for most parameters.
            items[:] = faults.chosen(items, 1 if self.backend == "triton" else None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        try:
            return (yield)
        except ValueError as error:
            promised = {"backend", "kernel_backend"}.intersection(item.fixturenames)
            if promised or "the native backend cannot run" not in str(error):
                raise
            pytest.skip(str(error))


def run(backend, arguments):
    # These tests leave the FP8 encoding to be inferred, which the library refuses on gfx942.
    with mock.patch.object(caches, "hardware", lambda _: Hardware("cpu", "cpu", 1)):
        named = any(Path(argument.partition("::")[0]).exists() for argument in arguments)
        selection = Selection(backend, only_faults=not named)
        return pytest.main(["-q", *arguments, *([] if named else faults.FILES)], [selection])
