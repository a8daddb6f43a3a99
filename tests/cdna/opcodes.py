"""Finds the function that executes an instruction."""

import re
from functools import cache

_HANDLERS = []


def executes(pattern, modifiers=""):
    """Registers `function(wave, instruction, *groups)` for the names that match `pattern`."""

    def register(function):
        _HANDLERS.append((re.compile(pattern), function, set(modifiers.split())))
        return function

    return register


def one_of(names):
    return f"({'|'.join(names)})"


@cache
def _find(name, modifiers):
    for pattern, function, understood in _HANDLERS:
        if (match := pattern.fullmatch(name)) and understood.issuperset(modifiers):
            return function, match.groups()
    return None


def decode(instructions):
    """`(function, groups)` for each. Nothing is guessed: an unknown name or modifier raises."""
    found = [_find(each.name, tuple(each.modifiers)) for each in instructions]
    pairs = zip(instructions, found, strict=True)
    if unknown := {each.name: each.text for each, handler in pairs if not handler}:
        raise NotImplementedError("the emulator lacks: " + "; ".join(unknown.values()))
    return found
