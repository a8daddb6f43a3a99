"""Keeps the docs in step with the code. `python -m tests.test_formats_docs` rewrites the tables."""

import re
from pathlib import Path

from flash_mla_rocm.formats import PACKED, PLAIN_BYTE, PLAIN_HALF

DOCS = Path(__file__).parent.parent / "docs"
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header, rows):
    return "".join(
        f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows]
    )


def plain_table():
    rows = [
        (f"`{each.name}`", f"`{dtype}`", each.number.bits, f"{each.number.largest:g}")
        for dtype, each in (PLAIN_HALF | PLAIN_BYTE).items()
    ]
    return table(("Name", "dtype", "Bits", "Largest number"), rows)


def packed_row(format):
    def run(each):
        return f"{each.size} {each.number.name} at {each.offset}" if each else "none"

    scales = f"{run(format.scales)}, one per {format.group} channels"
    if (ways := format.scale_interleave) > 1:
        scales += (
            f"; group `s` has number `{format.scales.size // ways} * (s % {ways}) + s // {ways}`"
        )
    placement = "inline"
    if format.split:
        rows = f"{format.data_row_bytes} + {format.token_bytes - format.data_row_bytes}"
        placement = f"split {rows}, padded to {format.page_multiple}"
    sizes = format.channels, format.token_bytes
    return (
        f"`{format.name}`",
        *sizes,
        placement,
        run(format.body),
        run(format.rope),
        scales,
        f"{format.least_scale:.3g}",
    )


def packed_table():
    header = ("Name", "`d`", "Bytes", "Placement", "Scaled", "RoPE", "Scales", "Least scale")
    return table(header, [packed_row(each) for name, each in PACKED.items() if "fnuz" not in name])


def current(text):
    tables = {"plain": plain_table(), "packed": packed_table()}
    return GENERATED.sub(lambda match: match[1] + tables[match[2]] + match[3], text)


def test_the_format_tables_are_current():
    text = (DOCS / "formats.md").read_text()
    assert len(GENERATED.findall(text)) == 2
    assert text == current(text), "run `python -m tests.test_formats_docs`"


if __name__ == "__main__":
    path = DOCS / "formats.md"
    path.write_text(current(path.read_text()))
