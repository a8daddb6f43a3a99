"""What the main loop of each HIP kernel may cost, in what the emulator can count.

A call runs on one CU over a short request and a longer one. The difference is the main loop's.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from ..cases import make_case
from ..paged_cases import make_paged
from ..quantized_cases import make_quantized
from ..sparse_cases import Prefill, make_sparse
from ..storage import HALVES
from . import counts, gpu

CPU = torch.device("cpu")
SHORT, LONG = 128, 256
PRODUCTS_ALLOWED = 1.1  # times the fewest
# The multiply-adds of the longest 16-bit instruction with a 16 x 16 result.
_PRODUCT = {"gfx90a": 16**3, "gfx942": 16**3, "gfx950": 2 * 16**3}
_V4_SCALE_BYTES = 8  # a token's lie apart from it, so no load can take 16


class Workload(NamedTuple):
    check: Callable  # runs the call, and compares it with the oracle
    rows: int  # a multiple of 16
    channels: int  # of a key and a value together
    caches: list
    narrow_token_bytes: int = 0


def dense(name, rows, length):
    if name in HALVES:
        case = make_case(CPU, [length], h_q=rows, dtype=HALVES[name])
    else:
        case = make_quantized(CPU, (name, "bf16"), [length], h_q=rows)
    named = {"kv_format": name} if name == "v32" else {}
    return Workload(lambda: case.check(case.decode(**named)), rows, 576 + 512, [case.cache])


def sparse(name, rows, length, **options):
    case = make_sparse(CPU, name, b=1, h_q=rows, topk=length, **options)
    named = {} if name in HALVES else {"kv_format": name}
    return Workload(
        lambda: case.check(case.decode(**named)),
        rows,
        case.q.shape[3] + 512,
        [case.main.cache.data],
        _V4_SCALE_BYTES if name.startswith("v4") else 0,
    )


def paged(call, rows, widths, length, **options):
    """The last 4 query tokens at most, so that a causal mask hides no whole step."""
    queries = rows // 16
    if call == "batch" and "scales" in options:
        options["scales"] = "head"  # it takes none for each token
    case = make_paged(CPU, [length], queries, heads=(16, 1), widths=widths, **options)
    arguments = getattr(case, "run_arguments" if call == "batch" else f"{call}_arguments")()
    names = {"kv_cache", "key_cache", "value_cache", "K", "V", "k", "v"} & arguments.keys()
    given = {name: arguments[name] for name in names}
    caches = given.get("kv_cache") or list(given.values())
    return Workload(lambda: case.check(case.run(call, **given)), rows, sum(widths), caches)


def _measured(workload):
    first = len(counts.launches)
    with gpu.with_processors(1):
        workload.check()
    (launch,) = [launch for launch in counts.launches[first:] if launch.products]
    return launch


def faults(short, long, workload, arch):
    """Says how the two launches, of which `workload` made the long one, exceed the budget."""
    fewest = workload.rows * (LONG - SHORT) * workload.channels / _PRODUCT[arch]
    products = long.products - short.products
    if not fewest <= products <= PRODUCTS_ALLOWED * fewest:
        yield f"{products} matrix instructions, where {fewest:.0f} would do"
    if conflicts := long.conflicts - short.conflicts:
        yield f"{conflicts.total()} cycles of bank conflicts, as in {conflicts.most_common(3)}"
    narrow = sum(map(long.narrow_bytes, workload.caches))
    if narrow > LONG * workload.narrow_token_bytes:
        yield f"{narrow / LONG:g} bytes of a token come in loads of under {counts.WIDE} bytes"


def keeps_its_budget(make):
    short, workload = _measured(make(SHORT)), make(LONG)
    long = _measured(workload)
    found = list(faults(short, long, workload, gpu.current().arch))
    assert not found, "\n".join([long.kernel, *found])


_HEIGHTS = (16, 32, 64)
_NUMBERS = {
    "bf16": {},
    "fp16": {"dtype": torch.float16},
    "e4m3fnuz": {"format": "e4m3fnuz", "scales": "token"},
}
# The call decides the layout: FlashInfer's rows, Hygon's transposed values, or AITER's packs.
_PAGED = [
    *product(["batch"], ["bf16", "fp16"], [(64, 64), (128, 128), (192, 128), (256, 256)]),
    *product(["batch"], ["e4m3fnuz"], [(64, 64), (128, 128)]),
    *product(["asm"], _NUMBERS, [(64, 64), (128, 128)]),
    *product(["hygon", "varlen"], ["bf16"], [(128, 128)]),
]
_WORKLOADS = {
    **{
        f"{make.__name__}-{name}-{rows}": partial(make, name, rows)
        for make, last in ((dense, "e4m3fn"), (sparse, "v4"))
        for name, rows in product(("bf16", "fp16", "v32", last), _HEIGHTS)
    },
    **{f"dense-{name}-16": partial(dense, name, 16) for name in ("e4m3fnuz", "e5m2", "int8")},
    **{f"sparse-{name}-16": partial(sparse, name, 16) for name in ("v32_fnuz", "v4_fnuz")},
    "prefill-bf16-64": partial(sparse, "bf16", 64, call=Prefill, d=512),
    **{
        f"{call}-{name}-{widths[0]}-{rows}": partial(paged, call, rows, widths, **_NUMBERS[name])
        for (call, name, widths), rows in product(_PAGED, (16, 64))
    },
}
BUDGETS = {f"count-{name}": partial(keeps_its_budget, make) for name, make in _WORKLOADS.items()}
