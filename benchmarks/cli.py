"""The command line."""

import argparse
import importlib.util
import os
import platform
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

import flash_mla_rocm
from flash_mla_rocm.backends import native
from flash_mla_rocm.device import hardware

from . import (
    cases,
    ceilings,
    drawn,
    nearby,
    overheads,
    peers,
    report,
    results,
    scaling,
    timelines,
    timing,
)
from .measure import measure


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Times flash_mla_rocm beside FlashMLA, FlashAttention-3 and AITER where it "
        "finds them, and beside plain PyTorch otherwise. Exits with 1 if one of our calls fails or "
        "is inaccurate.",
    )
    add = parser.add_argument_group("what to run (by default every case, and the overheads)")
    add.add_argument(
        "--groups",
        nargs="+",
        default=[],
        metavar="NAME",
        help="narrow, wide, small, fp8, sparse-wide, sparse-narrow, prefill, paged; "
        "or dense, sparse",
    )
    add.add_argument(
        "--cases", nargs="+", default=[], metavar="WORDS", help='such as: "h 128, b 1" "page 16"'
    )
    add.add_argument(
        "--shape",
        action="append",
        default=[],
        help='a case of your own; repeatable. Dense: "h 20, s_q 3, b 37, len ~5000, page 16", with '
        '", fp8" for an FP8 q and cache or ", fp8 cache" for a bf16 q. Sparse decode: "h 20, b 37, '
        'top-k 128 + 512 extra, V4". Prefill: "h 20, s_q 999, s_kv 5000, top-k 512, d 512". '
        'Paged: "h 28/4, d 192/128, b 37, len ~5000, page 16, prefill 999", with ", FP8", '
        '", Hygon" or ", AITER" for other caches',
    )
    survey = add.add_mutually_exclusive_group()
    survey.add_argument("--sweep", choices=cases.SWEEPS, help="vary this in the cases chosen")
    survey.add_argument(
        "--scaling",
        action="store_true",
        help="run the cases chosen at ten times their batch and length too, and exit with 1 if "
        "time grows faster than the tokens attended",
    )
    survey.add_argument(
        "--random",
        type=int,
        metavar="N",
        help="time N random shapes briefly, and list those in which a peer is faster",
    )
    survey.add_argument(
        "--nearby",
        type=int,
        metavar="N",
        help="replace each case chosen by N random shapes near it, in its group",
    )
    add.add_argument("--seed", type=int, help="of the random or nearby shapes (default: 0)")
    add.add_argument(
        "--overheads",
        choices=("yes", "no", "only"),
        nargs="?",
        const="yes",
        help="planning, host time and scratch (default: only when no cases are chosen)",
    )
    add.add_argument("--list", action="store_true", help="print the cases chosen and stop")
    add = parser.add_argument_group("contenders")
    add.add_argument("--backend", choices=("native", "triton"), help="force one of ours")
    add.add_argument(
        "--peers",
        type=Path,
        metavar="DIR",
        help="a folder with _flashmla*_C*.so and _vllm_fa3_C*.so, such as an unzipped vllm wheel",
    )
    add.add_argument("--plain", action="store_true", help="include plain PyTorch in every case")
    add = parser.add_argument_group("results")
    add.add_argument("--json", type=Path, metavar="FILE", help="save them, after every case")
    add.add_argument("--plot", type=Path, metavar="FILE", help="draw them (.png, .svg or .pdf)")
    add.add_argument("--load", type=Path, metavar="FILE", help="show saved ones; needs no GPU")
    add.add_argument(
        "--timeline",
        type=Path,
        metavar="DIR",
        help="instead of timing the cases, save a Chrome trace of each one's work items (Hopper)",
    )
    return parser


def _survey(options: argparse.Namespace) -> str | None:
    if options.random is not None:
        return results.RANDOM
    if options.nearby is not None:
        return results.NEARBY
    return results.SCALING if options.scaling else None


def _choose(options: argparse.Namespace) -> tuple[cases.Selection, bool]:
    """The cases to run, and whether to measure the overheads."""
    filtered = options.groups or options.cases
    narrowed = filtered or options.shape or options.sweep or _survey(options)
    if options.seed is not None and _survey(options) not in results.DRAWN:
        raise ValueError("--seed needs --random or --nearby")
    if options.random is not None and (filtered or options.shape):
        raise ValueError("--random draws its own cases, so none can be chosen")
    if options.overheads == "only":
        if narrowed or options.plot:
            raise ValueError("--overheads only runs no cases, so none can be chosen or plotted")
        return [], True
    chosen = cases.select(options.groups, options.cases) if filtered or not narrowed else []
    chosen += [("custom", cases.parse(shape)) for shape in options.shape]
    if options.sweep:
        chosen = cases.sweep(options.sweep, [case for _, case in chosen] or cases.SWEPT)
    if options.scaling:
        chosen = scaling.enlarged([case for _, case in chosen] or scaling.USUAL)
    if options.nearby is not None:
        chosen = nearby.around(chosen or cases.select([], []), options.nearby, options.seed or 0)
    if options.random is not None:
        chosen = drawn.draw(options.random, options.seed or 0)
    wanted = options.overheads == "yes" if options.overheads else not narrowed
    return list(dict.fromkeys(chosen)), wanted


def _check(options: argparse.Namespace) -> None:
    """Finds what would otherwise only fail, or be ignored, after the measuring."""
    for flag, path in (("--json", options.json), ("--plot", options.plot)):
        if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise ValueError(f"{flag} must name a file in a writable folder, got {path}")
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {options.plot}")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    for name, value in vars(options).items():
        if options.load and value and name not in ("load", "plot"):
            raise ValueError(f"--load measures nothing, so it takes no --{name}")
    if options.timeline:
        if not (options.timeline.is_dir() and os.access(options.timeline, os.W_OK)):
            raise ValueError(f"--timeline must name a writable folder, got {options.timeline}")
        for name in ("json", "plot", "peers", "plain", "overheads", "scaling"):
            if getattr(options, name):
                raise ValueError(f"--timeline races nothing, so it takes no --{name}")
    if options.peers:
        peers.check_folder(options.peers)


def _gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise ValueError("measuring needs a GPU, and torch sees none; --list and --load need none")
    return torch.device("cuda", torch.cuda.current_device())


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _measure(
    options: argparse.Namespace, chosen: cases.Selection, with_overheads: bool, device: torch.device
) -> results.Run:
    start = time.perf_counter()
    found = peers.find(options.peers)
    backend = options.backend or os.environ.get("FLASH_MLA_ROCM_BACKEND") or "automatic"
    run = results.Run(
        device=hardware(device).name,
        software=f"torch {torch.__version__}, Python {platform.python_version()}",
        backend=f"{backend} (native kernels built: {', '.join(native.built_for()) or 'none'})",
        peers=found.origins,
        ceilings=ceilings.measure(device, {case.cost().precision for _, case in chosen}),
        sweep=options.sweep,
        survey=_survey(options),
    )
    burst_ms = timing.BRIEF_BURST_MS if run.survey == results.RANDOM else timing.BURST_MS
    _say(report.heading(run))

    def keep() -> None:
        if options.json:
            results.save(run, options.json)

    for number, (group, case) in enumerate(chosen, 1):
        _say(f"[{number}/{len(chosen)}] {case}: ", end="")
        run.cases.append(measure(group, case, device, found, run.ceilings, options.plain, burst_ms))
        _say(report.progress(run.cases[-1]))
        keep()
    for overhead in overheads.measure(device, found) if with_overheads else ():
        _say(f"measured {overhead.what}")
        run.overheads.append(overhead)
        keep()
    _say(f"took {time.perf_counter() - start:.1f} s\n")
    return run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        _check(options)
        chosen, with_overheads = _choose(options)
        if options.list:
            print("\n".join(f"{group}: {case}" for group, case in chosen))
            return 0
        source = results.load(options.load) if options.load else _gpu()
        if options.plot and isinstance(source, results.Run) and not source.cases:
            raise ValueError(f"{options.load} has no cases to plot")
        if options.timeline and isinstance(source, torch.device):
            with flash_mla_rocm.use_backend(options.backend or "native"):
                for _, case in chosen:
                    print(timelines.save(case, source, options.timeline), flush=True)
            return 0
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")

    if isinstance(source, results.Run):
        run = source
    else:
        with flash_mla_rocm.use_backend(options.backend) if options.backend else nullcontext():
            run = _measure(options, chosen, with_overheads, source)
    print(report.render(run), flush=True)
    if options.plot:
        from . import plot

        plot.save(run, options.plot)
    return 0 if run.sound() else 1
