"""Strided places for a tensor, with other data beside it."""

from contextlib import contextmanager

import torch

from .cases import UNUSED_PAGE

GUARD = 77


def padded(axis, before, after):
    """A layout with unused entries on both sides of an axis."""

    def lay_out(tensor, filler):
        shape = list(tensor.shape)
        shape[axis] += before + after
        return tensor.new_full(shape, filler).narrow(axis, before, tensor.shape[axis])

    return lay_out


def interleaved(axis):
    """A layout in which each entry of an axis lies between those of two other tensors."""

    def lay_out(tensor, filler):
        shape = list(tensor.shape)
        shape.insert(axis + 1, 3)
        return tensor.new_full(shape, filler).select(axis + 1, 1)

    return lay_out


def swapped(first, second):
    def lay_out(tensor, filler):
        return tensor.new_full(tensor.transpose(first, second).shape, filler).transpose(
            first, second
        )

    return lay_out


def moved(tensor, layout):
    filler = torch.nan if tensor.is_floating_point() else UNUSED_PAGE
    filler = {torch.uint8: 0xFF, torch.int8: 127}.get(tensor.dtype, filler)
    return layout(tensor, filler).copy_(tensor)


@contextmanager
def guarded(tensor, axis):
    """A copy of `tensor` with guards on both sides of an axis, which the block must not touch."""
    inner = padded(axis, 8, 64)(tensor, GUARD)
    yield inner.copy_(tensor)
    inner.fill_(GUARD)
    overwritten = (inner._base != GUARD).nonzero()
    assert not len(overwritten), f"{len(overwritten)} guards overwritten, from {overwritten[0]}"
