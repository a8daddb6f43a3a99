"""Reads labels, such as `h 16, s_q 1, b 8, len ~4096, fp8`, or `h=16,b=8,len=99`."""

import re
from collections.abc import Collection, Mapping


def _listed(words: Collection[str], last: str) -> str:
    *first, final = words
    return f"{', '.join(first)} {last} {final}" if first else final


def read(
    text: str, defaults: Mapping[str, str | None], variants: Collection[str] = ()
) -> tuple[dict[str, str], str]:
    """The value of each key of `defaults`, where None marks a required one, and the variant.

    A variant is an item that stands alone. It is "" if the label has none.
    """
    given = {key: value for key, value in defaults.items() if value is not None}
    variant = ""
    for item in map(str.strip, text.split(",")):
        match = re.fullmatch(r"([\w-]+)[\s=]+(.+)", item)
        if item in variants:
            if variant:
                raise ValueError(f"a shape cannot be both {variant} and {item}")
            variant = item
        elif match and match[1] in defaults:
            given[match[1]] = match[2]
        else:
            alone = f", or {_listed(variants, 'or')} alone" if variants else ""
            raise ValueError(f"expected {_listed(defaults, 'or')} and a value{alone}, got {item!r}")
    if missing := [key for key in defaults if key not in given]:
        required = _listed([key for key, value in defaults.items() if value is None], "and")
        raise ValueError(f"a shape needs {required}, but {text!r} has no {missing[0]}")
    return given, variant


def counts(given: Mapping[str, str], *keys: str) -> list[int]:
    for key in keys:
        if not given[key].isdecimal() or int(given[key]) < 1:
            raise ValueError(f"{key} must be a positive integer, got {given[key]!r}")
    return [int(given[key]) for key in keys]
