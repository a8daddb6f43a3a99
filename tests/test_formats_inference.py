"""Which format a cache is taken to have, from its dtype, its shape and what the call declares."""

import pytest
import torch

from flash_mla_rocm import KVFormat, caches, flash_mla_with_kvcache, get_mla_metadata
from flash_mla_rocm.caches import Declared
from flash_mla_rocm.device import Hardware

FN, FNUZ, E5M2 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2
U8, I8, BF16 = torch.uint8, torch.int8, torch.bfloat16


def settle(dtype, width, channels, word=None, integers=None):
    data = torch.empty(2, 4, 1, width, dtype=dtype)
    cache = caches.described("cache", data, Declared("option", word, integers), channels)
    assert cache.data.data_ptr() == data.data_ptr()
    return cache.format.name


@pytest.fixture
def gfx942(monkeypatch):
    monkeypatch.setattr(caches, "hardware", lambda device: Hardware("MI300X", "gfx942", 304))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ((BF16, 576, 576), "bf16"),
        ((torch.float16, 576, 576, "auto"), "fp16"),
        ((FN, 576, 576), "fp8_e4m3"),
        ((FNUZ, 576, 576, "fp8"), "fp8_e4m3fnuz"),
        ((E5M2, 288, 288), "fp8_e5m2"),
        ((U8, 576, 576, "fp8"), "fp8_e4m3"),
        ((I8, 576, 576, "FP8_E5M2"), "fp8_e5m2"),
        ((U8, 576, 576, "int8"), "int8"),
        ((I8, 576, 576, None, "fp8"), "fp8_e4m3"),
        ((U8, 576, 576, None, "int8"), "int8"),
        ((U8, 656, 576), "v32"),
        ((FN, 584, 512), "v4"),
        ((I8, 352, None), "nvfp4"),
        ((U8, 656, 576, "fp8_ds_mla"), "v32"),
        ((U8, 352, 576, "nvfp4_ds_mla"), "nvfp4"),
        ((U8, 528, 512, "V32_NO_ROPE"), "v32_no_rope"),
        ((FN, 528, 512, KVFormat.V41_SPLIT_FNUZ), "v41_split_fnuz"),
    ],
    ids=str,
)
def test_what_is_settled(call, name):
    assert settle(*call) == name


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ((U8, 528, 512), ValueError, "option as one of v32_no_rope, v41, v41_split$"),
        ((U8, 288, 512), ValueError, "option as one of v41_fp4, v41_fp4_split$"),
        ((FNUZ, 656, 576), ValueError, "v32, v32_fnuz$"),
        ((U8, 576, 576), TypeError, "does not say how it is encoded"),
        ((FN, 576, 576, "fp8_e5m2"), ValueError, "^option=.* contradicts"),
        ((FNUZ, 576, 576, "fp8_e4m3"), ValueError, "^option=.* contradicts"),
        ((FN, 576, 576, "int8"), ValueError, "^option=.* contradicts"),
        ((U8, 576, 576, "auto"), ValueError, "^option=.* contradicts"),
        ((BF16, 576, 576, "fp8"), ValueError, "^option=.* contradicts"),
        ((BF16, 656, 576, "v32"), ValueError, "^option=.* contradicts"),
        ((U8, 656, 512, None, "fp8"), ValueError, "fits no packed format for 512 channels"),
        ((U8, 584, 576), ValueError, "for 576 channels: v4 has that size, but needs 512"),
        ((U8, 584, 512, "v32"), ValueError, "656 bytes a token for v32"),
        ((U8, 656, 512, "v32"), ValueError, "of 576 channels"),
        ((U8, 656, 576, "fp8"), ValueError, "576 channels of fp8_e4m3"),
        ((U8, 656, 576, "v33"), ValueError, "^option must be one of .*v32"),
        ((U8, 656, 576, 32), TypeError, "^option must be a KVFormat"),
    ],
    ids=str,
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        settle(*call)


@pytest.mark.parametrize(
    "call",
    [
        (U8, 576, 576, "fp8"),
        (I8, 576, 576, None, "fp8"),
        (U8, 656, 576),
        (FN, 656, 576, "fp8_ds_mla"),
    ],
    ids=str,
)
def test_gfx942_has_no_default_encoding(gfx942, call):
    with pytest.raises(ValueError, match="e4m3fn or e4m3fnuz on gfx942"):
        settle(*call)


def test_gfx942_takes_a_declared_encoding(gfx942):
    assert settle(FNUZ, 576, 576, "fp8") == "fp8_e4m3fnuz"
    assert settle(U8, 576, 576, "fp8_e4m3") == "fp8_e4m3"
    assert settle(U8, 584, 512, "v4") == "v4"
    assert settle(U8, 584, 512, "v4_fnuz") == "v4_fnuz"


@pytest.mark.parametrize(
    ("width", "view", "message"),
    [
        (1312, lambda pool: pool[..., ::2], "contiguous tokens"),
        (660, lambda pool: pool[..., 1:657], "aligned to 4 bytes"),
        (657, lambda pool: pool[..., :656], "aligned to 4 bytes"),
        (640, lambda pool: pool[..., :584], "contiguous pages"),
        (584, lambda pool: pool.expand(2, 4, 2, 584), "1 head"),
    ],
)
def test_a_packed_layout_that_cannot_be_read_in_place(width, view, message):
    data = view(torch.empty(2, 4, 1, width, dtype=U8))
    with pytest.raises(ValueError, match=f"^cache must have.*{message}"):
        caches.described("cache", data, Declared("option"), None)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_a_value_width_that_a_packed_format_lacks_is_named(sparse):
    q, cache = torch.zeros(1, 1, 1, 576, dtype=BF16), torch.zeros(1, 4, 1, 656, dtype=U8)
    ids = torch.zeros(1, 1, 1, dtype=torch.int32)
    with pytest.raises(ValueError, match="^head_dim_v must be 512, .* v32, got 448"):
        flash_mla_with_kvcache(
            q, cache, ids[0], ids[0, 0], 448, *get_mla_metadata(), indices=ids if sparse else None
        )
