"""The native backend: hands pointers, strides and a stream to the extension built from csrc/."""

from ..params import Params


def built_for() -> tuple[str, ...]:
    """The architectures that the extension was built for, such as ("sm90a",)."""
    return ()


def why_not(params: Params) -> str | None:
    return "the native extension was not built"
