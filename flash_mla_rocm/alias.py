"""Answering to FlashMLA's import name."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_NAME = "flash_mla"
_FUSED = "fused_norm_rope_attn_rope_cast"


class _Alias(ModuleType):
    def __init__(self, name: str, contents: dict[str, Any]) -> None:
        super().__init__(name, "Provided by flash_mla_rocm.")
        self.__dict__.update(contents)
        self.__spec__ = ModuleSpec(name, None)  # importlib.util.find_spec fails without one


def _not_fused(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"flash_mla_rocm does not have {_FUSED}: switch off the engine's fused attention path"
    )


class _Fused(_Alias):
    __call__ = _not_fused


def install_as_flash_mla() -> None:
    """Makes `import flash_mla` give this library's calls, with SGLang's keywords, in this process.

    Call it before anything imports `flash_mla`. A second call does nothing.
    """
    present = sys.modules.get(_NAME)
    if isinstance(present, _Alias):
        return
    if present is not None:
        raise RuntimeError(
            f"another {_NAME} is already imported ({present!r}): "
            "call install_as_flash_mla() before importing it or the engine"
        )

    import flash_mla_rocm

    from .integrations import sglang

    calls = {
        name: getattr(module, name)
        for module in (flash_mla_rocm, sglang)
        for name in module.__all__
    }
    fused_calls = ("prefill", "decode", "permute_q_b_proj", "permute_wv_proj")
    children = {
        "flash_mla_interface": _Alias(f"{_NAME}.flash_mla_interface", calls),
        _FUSED: _Fused(f"{_NAME}.{_FUSED}", dict.fromkeys(fused_calls, _not_fused)),
    }
    # An empty path keeps the submodules of an installed FlashMLA from being mixed in.
    package = _Alias(
        _NAME, {**calls, **children, "__path__": [], "__version__": flash_mla_rocm.__version__}
    )
    sys.modules.update({module.__name__: module for module in (package, *children.values())})
