"""Makes the virtual environment that `make` works in.

It sees the packages of the Python that runs this script if torch is among them, so that torch and
its Triton are used as they are, and nothing is installed beside them.
"""

import importlib.metadata
import importlib.util
import site
import sys
import venv
from pathlib import Path

from . import ROOT

FOLDER = ROOT / "build" / "venv"


def create(folder: Path) -> None:
    """Does nothing if `folder` is already an environment made from this Python."""
    if Path(sys.prefix).resolve() == folder.resolve():
        return
    # Debian's Python has no ensurepip without python3-venv; then its own pip has to serve.
    own_pip = _has("ensurepip")
    if not own_pip and not _has("pip"):
        sys.exit(f"error: {sys.executable} has neither ensurepip nor pip (Debian: python3-venv)")
    inherited = _site_folders() if _has("torch") or not own_pip else []

    origin = folder / "origin.txt"
    # A new torch starts afresh, or a Triton installed for the old one would hide its own.
    torch = [package.version for package in importlib.metadata.distributions(name="torch")]
    description = "\n".join([sys.version, sys.prefix, *torch, *inherited])
    if origin.exists() and origin.read_text() == description:
        return
    print(f"Making {folder} from {sys.executable}", flush=True)
    venv.create(folder, clear=True, symlinks=True, with_pip=own_pip)
    # --system-site-packages would skip an active virtual environment, and see only its base.
    (packages,) = folder.glob("lib/python*/site-packages")
    lines = [f"import site; site.addsitedir({path!r})\n" for path in inherited]
    (packages / "inherited.pth").write_text("".join(lines))
    origin.write_text(description)


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _site_folders() -> list[str]:
    folders = {*site.getsitepackages(), site.getusersitepackages()}
    return [path for path in sys.path if path in folders]


if __name__ == "__main__":
    create(FOLDER)
