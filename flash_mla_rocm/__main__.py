"""`python -m flash_mla_rocm demo`, `info` and `check`."""

import argparse
import sys
from contextlib import nullcontext

import torch

from . import backends
from .cli.check import check
from .cli.demo import demo
from .cli.info import info


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if text not in choices:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)} here, got {text!r}")
    return torch.device("cuda:0" if text == "cuda" else text)


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "--device",
        type=_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda or cuda:N (default: %(default)s)",
    )
    common.add_argument("--backend", choices=backends.NAMES, help="force a backend")

    parser = argparse.ArgumentParser(prog="python -m flash_mla_rocm")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", parents=[common], help="say what was built and what will run")
    options = commands.add_parser(
        "check", parents=[common], help="compare every call on each backend with the reference"
    )
    options.add_argument("only", nargs="*", metavar="TEXT", help="only calls with it in their name")
    options = commands.add_parser(
        "demo", parents=[common], help="decode through a DeepSeek-V3-shaped attention layer"
    )
    options.add_argument("--batch", type=_positive, help="requests (default: 64, or 4 on a CPU)")
    options.add_argument(
        "--length", type=_positive, help="most tokens in a request (default: 8192, or 512 on a CPU)"
    )
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    on_gpu = args.device.type == "cuda"
    try:
        with (
            backends.use_backend(args.backend) if args.backend else nullcontext(),
            torch.cuda.device(args.device) if on_gpu else nullcontext(),
        ):
            if args.command == "info":
                info(args.device)
                return 0
            if args.command == "check":
                return 0 if check(args.device, args.backend, args.only) else 1
            batch, length = (64, 8192) if on_gpu else (4, 512)
            return 0 if demo(args.device, args.batch or batch, args.length or length) else 1
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
    except torch.OutOfMemoryError:
        print("error: out of GPU memory: try a smaller --batch or --length", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
