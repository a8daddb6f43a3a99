"""Checks key and value caches, and views every layout as `Pages`. Nothing is copied."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import caches, checks
from ..caches import Declared
from ..formats import Pages

MAX_WIDTH = 256
_INTERLEAVED_BYTES = 16


class Layout(NamedTuple):
    axes: tuple[str, ...]
    order: tuple[int | None, ...]  # which of them is each axis of `Pages.data`; None has size 1


NHD = Layout(("pages", "page_size", "h_kv", "width"), (0, 1, None, 2, 3, None))
HND = Layout(("pages", "h_kv", "page_size", "width"), (0, 2, None, 1, 3, None))
TRANSPOSED = Layout(("pages", "h_kv", "width", "page_size"), (0, 3, None, 1, 2, None))
X_PACKED = Layout(("pages", "h_kv", "width / x", "page_size", "x"), (0, 3, None, 1, 2, 4))
SHUFFLED = Layout(("pages", "h_kv", "page_size / x", "width", "x"), (0, 2, 4, 1, 3, None))
UNPAGED = Layout(("tokens", "h_kv", "width"), (0, None, None, 1, 2, None))  # pages of one token


class Given(NamedTuple):
    """An unchecked cache, and what the call names it."""

    name: str
    value: object
    layout: Layout


def pair(key: Given, value: Given, declared: Declared, device: torch.device) -> tuple[Pages, Pages]:
    """Keys and values that differ at most in layout and width."""
    keys, values = _pages(key, declared, device), _pages(value, declared, device)
    if values.format is not keys.format:
        raise TypeError(
            f"{value.name} must hold {keys.format.name} like {key.name}, got {values.format.name}"
        )
    for axis, expected, got in (
        (key.layout.axes[0], len(keys.data), len(values.data)),
        ("page_size", keys.page_size, values.page_size),
        ("h_kv", keys.heads, values.heads),
    ):
        if got != expected:
            raise ValueError(
                f"{value.name} [{', '.join(value.layout.axes)}] must have {axis} = {expected} "
                f"like {key.name}, got {got}"
            )
    return keys, values


def _pages(given: Given, declared: Declared, device: torch.device) -> Pages:
    name, value, (axes, order) = given
    tensor = checks.tensor(name, value, axes, declared.dtypes, device)
    checks.no_gradient(name, tensor)
    data, format = caches.unpacked(name, tensor, declared)
    sizes, strides = data.shape, data.stride()
    if axes[-1] == "x" and sizes[-1] != (x := _INTERLEAVED_BYTES // data.element_size()):
        raise ValueError(
            f"{name} [{', '.join(axes)}] must have x = {x} for {format.name}, got {list(sizes)}"
        )
    view = data.as_strided(
        [1 if axis is None else sizes[axis] for axis in order],
        [0 if axis is None else strides[axis] for axis in order],
    )
    pages = Pages(view, format)
    if not (pages.page_size and pages.heads and 1 <= pages.channels <= MAX_WIDTH):
        raise ValueError(
            f"{name} [{', '.join(axes)}] must have a head, a token in a page and a width of "
            f"1 to {MAX_WIDTH}, got {list(sizes)}"
        )
    return pages


def with_scale(pages: Pages, name: str, value: object) -> Pages:
    """Adds a scale for the whole tensor or for each head, if there is one."""
    scale = checks.scale(name, value, pages.heads, pages.data.device)
    if scale is None:
        return pages
    return pages._replace(scale=scale.expand(len(pages.data), pages.page_size, pages.heads))


def with_token_scales(pages: Pages, name: str, value: object) -> Pages:
    """Adds AITER's scale for each token and head, in either of its layouts."""
    count, page_size, heads = len(pages.data), pages.page_size, pages.heads
    by_page, by_slot = (count, heads, page_size), (heads, pages.slots)
    expected = f"float32 {list(by_page)} or {list(by_slot)}"
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, {expected}, got {type(value).__name__}")
    checks.tensor(name, value, ("any",) * value.ndim, (torch.float32,), pages.data.device)
    checks.no_gradient(name, value)
    if value.shape in (by_page, (*by_page, 1)):
        return pages._replace(scale=value.view(by_page).transpose(1, 2))
    if value.shape == by_slot:
        return pages._replace(scale=value.view(heads, count, page_size).permute(1, 2, 0))
    raise ValueError(
        f"{name} must have a scale for each head and slot, {expected}, got {list(value.shape)}"
    )
