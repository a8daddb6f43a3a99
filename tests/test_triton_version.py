"""A Triton that is missing or too old is declined with the reason."""

import sys
from types import SimpleNamespace

import pytest

from flash_mla_rocm import use_backend
from flash_mla_rocm.backends import triton as backend

from .cases import make_case


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        (None, "Triton is not installed"),
        ("2.10.0", r"Triton 2\.10\.0 is too old: 3\.4 or later"),
        ("3.3.1+git1234", r"Triton 3\.3\.1\+git1234 is too old: 3\.4 or later"),
        ("3.4.0", "Triton needs a GPU"),
        ("3.10.0+rocm7.1", "Triton needs a GPU"),
    ],
)
def test_the_reason(monkeypatch, version, reason):
    monkeypatch.setitem(sys.modules, "triton", version and SimpleNamespace(__version__=version))
    monkeypatch.setattr(backend, "_missing", backend._missing.__wrapped__)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with use_backend("triton"), pytest.raises(ValueError, match=reason):
        make_case("cpu", [3]).decode()
