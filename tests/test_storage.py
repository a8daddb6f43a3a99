"""The tests' own decoder agrees with PyTorch and with bytes worked out from the formats."""

import pytest
import torch

from .storage import BYTES, PACKED, Stored, decode, store

WIDTHS = {"v32": 656, "v4": 584, "nvfp4": 352, "v41_fp4": 288, "v41_fp4_split": 288}


@pytest.mark.parametrize("kind", BYTES)
def test_every_code_agrees_with_pytorch(kind):
    codes = torch.arange(256).to(torch.uint8)
    expected = codes.view(BYTES[kind]).double()
    torch.testing.assert_close(decode(codes, kind), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", PACKED)
def test_values_survive_a_round_trip(name):
    values = torch.randn(2, 3, 1, PACKED[name].d, generator=torch.Generator().manual_seed(0))
    values[1, 1] = torch.nan
    stored = store(values, name)
    assert stored.data.shape == (2, 3, 1, WIDTHS.get(name.removesuffix("_fnuz"), 528))
    half_step = 0.8 if PACKED[name].numbers == "e2m1" else 0.26  # for values up to about 4
    torch.testing.assert_close(
        stored.values().float(), values, rtol=0, atol=half_step, equal_nan=True
    )


@pytest.mark.parametrize(
    ("name", "page", "expected"),
    [
        # Offsets are in a page of two tokens; each sets channels of the second.
        (
            "v32",
            {656 + 130: 0x3C, 656 + 518: 0x40, 656 + 519: 0x40, 656 + 531: 0x40},
            {130: 4.5, 513: 2},
        ),
        ("v4", {576 + 70: 0xB8, 576 + 449: 0x40, 1152 + 8 + 1: 129}, {70: -4, 448: 2}),
        ("v41", {528 + 40: 0x38, 528 + 513: 126}, {40: 0.5}),
        ("v41_fp4_split", {256 + 8: 0xF1, 512 + 32 + 1: 0x40}, {16: 1, 17: -12}),
        ("nvfp4", {352 + 8: 0x03, 352 + 256: 0x38, 352 + 320 + 8: 0x40}, {16: 3, 512: 1}),
    ],
)
def test_bytes_are_where_the_format_says(name, page, expected):
    data = torch.zeros(1, 2, 1, WIDTHS.get(name, 528), dtype=torch.uint8)
    data.view(-1)[list(page)] = torch.tensor(list(page.values()), dtype=torch.uint8)
    first, second = Stored(data, name).values()[0, :, 0].tolist()
    assert not any(first)
    assert {channel: value for channel, value in enumerate(second) if value} == expected
