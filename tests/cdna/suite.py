"""Runs the ordinary tests of the backends on the emulator, as far as their cases are small."""

from unittest import mock

import pytest

from flash_mla_rocm import caches
from flash_mla_rocm.device import Hardware

# The fixtures of tests/conftest.py whose tests also run on a CPU.
_SMALL = {"backend", "kernel_backend", "portable_backend", "sweep_backend", "cpu_backend"}

# The kinds of fault that attention kernels are known for, by file and by the start of a test's id.
FAULTS = {
    "decode_values": """
        the_tail_of_a_page_is_not_read*fillernan*h_q16]
        padding_requests*h_q16] a_table_or_cache_without_pages*h_q16]
    """,
}


class Selection:
    """A pytest plugin. It gives one backend to the tests that take one, and drops the others."""

    def __init__(self, backend):
        self.backend = backend

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc):
        for name in _SMALL.intersection(metafunc.fixturenames):
            only = pytest.mark.parametrize(name, [self.backend], indirect=True)
            metafunc.definition.add_marker(only)

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if _SMALL.intersection(item.fixturenames)]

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
        return pytest.main(["-q", *arguments], plugins=[Selection(backend)])
