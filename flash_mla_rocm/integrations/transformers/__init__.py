"""Runs the attention of a Hugging Face transformers model on this library."""

from importlib import metadata

_ADVICE = "pip install 'transformers>=5.17', or this package's `transformers` extra"

try:
    _version = metadata.version("transformers")
except metadata.PackageNotFoundError:
    raise ImportError(f"transformers is not installed: {_ADVICE}") from None
if tuple(map(int, _version.split(".")[:2])) < (5, 17):
    raise ImportError(f"transformers {_version} is too old: {_ADVICE}")

from .switch import disable, enable  # noqa: E402

__all__ = ["disable", "enable"]
