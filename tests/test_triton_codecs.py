"""The Triton backend's integer codecs give what the reference gives, for every code."""

import pytest
import torch

from flash_mla_rocm import backends
from flash_mla_rocm.formats import PACKED, PLAIN_BYTE, Cache
from flash_mla_rocm.params import ReadCacheParams, WriteCacheParams

from .conftest import HAS_GPU

pytest.importorskip("triton", reason="needs Triton")
pytestmark = [pytest.mark.gpu] if HAS_GPU else []
DEVICE = "cuda" if HAS_GPU else "cpu"
BACKENDS = (("triton", DEVICE), ("reference", "cpu"))


def by_name(formats):
    return pytest.mark.parametrize("form", formats, ids=lambda form: form.name)


def assert_writes_agree(source, form, width, scale=None):
    written = []
    for name, device in BACKENDS:
        data = torch.full((source.shape[0], source.shape[1], 1, width), 0xA5, dtype=torch.uint8)
        cache = Cache(data.to(device), form)
        divisor = None if scale is None else torch.tensor([scale], device=device)
        backends.load(name).run(WriteCacheParams(source.to(device), None, None, divisor, cache))
        written.append(cache.data.cpu())
    torch.testing.assert_close(*written, rtol=0, atol=0)


@by_name(PLAIN_BYTE.values())
@pytest.mark.parametrize("scale", [None, 0.37])
def test_every_float16_is_encoded_as_by_the_reference(form, scale):
    """These include every tie, every subnormal code, both zeros and both infinities."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    assert_writes_agree(values.masked_fill(values.isnan(), 0).view(2, 64, 512), form, 512, scale)


@by_name(PACKED.values())
def test_groups_of_any_size_are_packed_as_by_the_reference(form):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.cat([torch.zeros(1), torch.logspace(-40, 36, 47), torch.logspace(-4, 4, 48)])
    values = torch.randn(96, form.channels, generator=generator) * sizes[:, None]
    assert_writes_agree(values.bfloat16().view(6, 16, -1), form, form.token_bytes)


@by_name(PACKED.values())
def test_random_bytes_are_decoded_as_by_the_reference(form):
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (6, 16, 1, form.token_bytes), generator=generator).to(torch.uint8)
    read = []
    for name, device in BACKENDS:
        out = torch.empty(6, 16, 1, form.channels, dtype=torch.bfloat16, device=device)
        backends.load(name).run(ReadCacheParams(Cache(data.to(device), form), out))
        read.append(out.cpu())
    torch.testing.assert_close(*read, rtol=0, atol=0, equal_nan=True)
