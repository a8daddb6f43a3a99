"""A plan of one row forbids splitting only if the caller made it."""

import pytest
import torch

from flash_mla_rocm import FlashMLASchedMeta, backends, flash_mla_with_kvcache


@pytest.fixture
def splits(monkeypatch):
    """Calling it with a plan and a number of heads says whether decode may split requests."""
    calls = []
    monkeypatch.setattr(backends, "run", calls.append)

    def decode(metadata, heads):
        q = torch.zeros(1, 1, heads, 576, dtype=torch.bfloat16)
        table = torch.zeros(1, 1, dtype=torch.int32)
        flash_mla_with_kvcache(q, q[:, :, :1], table, table[0], 512, metadata)
        return calls[-1].split

    return decode


@pytest.fixture
def one_part(splits):
    metadata = FlashMLASchedMeta()
    splits(metadata, 1024)
    assert len(metadata.tile_scheduler_metadata) == 1
    return metadata


def test_our_plan_of_one_part_lets_another_shape_split(splits, one_part):
    assert splits(one_part, 16)


def test_a_row_that_the_caller_assigns_later_forbids_it(splits, one_part):
    one_part.tile_scheduler_metadata = torch.zeros(1, 8, dtype=torch.int32)
    assert not splits(one_part, 16)
