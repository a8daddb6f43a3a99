"""Keeps the sanitizer's program, every_kernel.py, in working order."""

import pytest

from . import every_kernel

RECIPES = every_kernel.recipes()


@pytest.mark.parametrize("call", sorted({name.split()[0] for name in RECIPES}))
def test_its_calls_are_right_and_survive_garbage(native_backend, call):
    for name, recipe in RECIPES.items():
        if name.startswith(call):
            every_kernel.launch(recipe, native_backend.device)


def test_a_filter_that_matches_nothing_is_an_error(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(SystemExit, match="no call's name holds dense and v4"):
        every_kernel.main(["dense", "v4"])
