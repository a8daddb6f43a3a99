"""Launches every native kernel on tiny inputs, for a sanitizer to watch:

    compute-sanitizer --tool memcheck --error-exitcode 1 python -m tests.every_kernel [TEXT ...]

Each call runs split, unsplit and batch-invariant where it can, and with garbage in its lists. Only
calls whose name holds every TEXT run. Inputs are made and results checked on the CPU, so that the
sanitizer sees little else.
"""

import os
import sys
from functools import partial
from itertools import product

import torch

from flash_mla_rocm import use_backend

from . import any_call
from .execution import short_pieces
from .garbage import with_garbage
from .loops import LINE, LOOPS, forced, usual_blocks
from .quantized_cases import NATIVE_KINDS
from .storage import HALVES, PACKED

LENGTHS = [330, 0, 70]  # enough tiles to reuse every stage of a ring
ROWS = [3, 20, 40]  # a partly filled block of each size
WIDTHS = [576, 512]
PAGED_WIDTHS = [(64, 64), (128, 128), (192, 128), (256, 256)]
PAGED_WIDTHS += [] if torch.version.hip else [(192, 192)]
BYTE_WIDTHS = PAGED_WIDTHS[:2] if torch.version.hip else PAGED_WIDTHS

_UNSPLIT = {  # by an argument that tells the call from the others
    "tile_scheduler_metadata": {"tile_scheduler_metadata": torch.zeros(1, 8, dtype=torch.int32)},
    "kv_last_page_lens": {"num_kv_splits": 1},
    "cu_seqlens_kv": {"deterministic": True},
}


def _latent_recipes():
    for h_q, d in product(ROWS, WIDTHS):
        # Pages of 64 tokens come by the copy engine, and those of 7 token by token.
        shape = {"h_q": h_q, "d": d, "page_size": 64 if d == 576 else 7}
        for kind in [(name, name) for name in HALVES] + NATIVE_KINDS:
            if kind[0] not in PACKED or PACKED[kind[0]].d == d:
                yield partial(any_call.dense_call, kind=kind, causal=True, **shape)
        for format in (*HALVES, "v32" if d == 576 else "v4"):
            options = {"holes": True, "sink": True, "extra": {"topk": 20, "tokens": 20}}
            yield partial(any_call.sparse_call, format=format, tokens=40, **options, **shape)
    for h_q in ROWS:
        yield partial(any_call.aiter_call, s_q=[1, 1, 0], h_q=h_q, logit_cap=30.0)
        yield partial(any_call.prefill_call, tokens=40, h_q=h_q)
    for format, d in product(HALVES, WIDTHS):
        yield partial(any_call.prefill_call, format=format, tokens=40, h_q=5, d=d)


def _forced_recipes():
    """Hopper's ways for sparse calls that are larger than these."""
    for (format, d), dtype in product([("v32", 576), ("v4", 512)], HALVES.values()):
        for name, loop in LOOPS.items():
            shape = {"format": format, "d": d, "dtype": dtype, "h_q": loop.rows - 3}
            yield partial(sparse_in_loop, loop=name, holes=True, tokens=40, **shape)
    for h_q in (5, 13):
        yield partial(prefill_in_pieces, h_q=h_q, holes=True, tokens=40)


def sparse_in_loop(device, lengths, loop, **options):
    call = any_call.sparse_call(device, lengths[:1] * 3, **options)

    def function(**arguments):
        with forced(loop, LINE):
            return call.function(**arguments)

    return call.but(function=function)


def prefill_in_pieces(device, lengths, **options):
    return any_call.prefill_call(device, [7 * length for length in lengths], **options)


def _paged_recipes():
    for dtype, s_q in product(HALVES.values(), [1, 20]):
        shape = {"h_q": 8, "h_kv": 2, "s_q": s_q, "dtype": dtype}
        for widths in PAGED_WIDTHS:
            yield partial(any_call.varlen_call, widths=widths, **shape)
        yield partial(any_call.batch_call, page_size=8, **shape)
        for widths, format in product(BYTE_WIDTHS, ("e4m3fn", "int8")):
            yield partial(any_call.batch_call, format=format, widths=widths, **shape)
        for format in (None, "e4m3fn", "int8"):
            yield partial(any_call.batch_call, format=format, sink=True, cap=30.0, **shape)
            yield partial(any_call.hygon_call, format=format, window_left=200, **shape)
            yield partial(any_call.asm_call, format=format, scales="token", **shape)
    if torch.version.hip:
        return
    formats = [(None, dtype) for dtype in HALVES.values()]
    formats += [(format, torch.bfloat16) for format in ("e4m3fn", "int8")]
    for (format, dtype), widths, s_q in product(formats, PAGED_WIDTHS, [1, 20]):
        if widths != (128, 128):  # a call with options has other kernels
            shape = {"h_q": 8, "h_kv": 2, "s_q": s_q, "dtype": dtype, "widths": widths}
            yield partial(any_call.batch_call, format=format, cap=30.0, **shape)
    for format, widths in product((None, "e4m3fn"), PAGED_WIDTHS[:2]):
        # More items than SMs, so that heads come in pairs.
        yield partial(any_call.batch_call, format=format, h_q=92, h_kv=46, s_q=20, widths=widths)
    for maker, format, s_q in product((any_call.batch_call, long_batch), (None, "e4m3fn"), [1, 40]):
        yield partial(maker, format=format, h_q=8, h_kv=2, s_q=s_q, runs=2)  # to read the memo


def long_batch(device, lengths, **options):
    """It is too long to be dealt."""
    return any_call.batch_call(device, [7 * length for length in lengths], **options)


def recipes():
    """By name."""
    found = {}
    forced_recipes = () if torch.version.hip else _forced_recipes()
    for recipe in (*_latent_recipes(), *forced_recipes, *_paged_recipes()):
        options = (f"{name}={value}".replace(" ", "") for name, value in recipe.keywords.items())
        found[" ".join([recipe.func.__name__, *options])] = recipe
    return found


def _unsplit(call):
    """The arguments that keep each request in one block, if the call has any."""
    return next((_UNSPLIT[name] for name in call.arguments if name in _UNSPLIT), {})


def launch(recipe, device):
    call = recipe("cpu", LENGTHS)

    def run(changes):
        tensors = call.given(**changes).tensors()
        copies = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
        if isinstance(pair := call.arguments.get("kv_cache"), tuple):
            copies["kv_cache"] = tuple(tensor.to(device) for tensor in pair)
        result = call.function(**call.arguments | changes | copies)
        return [part.cpu() for part in result]

    call.check(run({}))
    if unsplit := _unsplit(call):
        call.check(run(unsplit))
    lists = call.lists()
    if plan := call.arguments.get("tile_scheduler_metadata"):
        lists["tile_scheduler_metadata"] = plan.tile_scheduler_metadata.cpu()
    if "kv_len_arr" in lists:  # its plan refuses all other garbage
        lists = {"kv_indices": lists["kv_indices"]}
    seeds = enumerate(lists.items(), start=call.q.numel())
    garbage = {name: with_garbage(tensor, seed, 0.3) for seed, (name, tensor) in seeds}
    run(garbage)
    if call.may_be_invariant:
        with short_pieces():
            call.check(run({"enable_batch_invariant": True}))
            run(garbage | {"enable_batch_invariant": True})


def main(words):
    # Before the first allocation: in torch's pools, a stray access would land in another tensor.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    chosen = {name: each for name, each in recipes().items() if all(w in name for w in words)}
    if not chosen:
        sys.exit(f"error: no call's name holds {' and '.join(words)}")
    if not torch.cuda.is_available():
        sys.exit("error: there is no GPU")
    torch.set_num_threads(1)
    with use_backend("native"), usual_blocks():
        for name, recipe in chosen.items():
            print(name, flush=True)
            launch(recipe, torch.device("cuda"))
    print(f"{len(chosen)} calls were right, and survived garbage")


if __name__ == "__main__":
    main(sys.argv[1:])
