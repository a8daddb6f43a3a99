"""Public names and signatures are permanent. `python -m tests.test_public_api` records new ones."""

import enum
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

RECORD = Path(__file__).with_name("public_api.txt")
MODULES = [
    "flash_mla_rocm",
    "flash_mla_rocm.distributed",
    "flash_mla_rocm.integrations.sglang",
    "flash_mla_rocm.integrations.transformers",
    "flash_mla_rocm.integrations.vllm",
]


def signature(function):
    """Without annotations, which no caller depends on."""
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return found.replace(parameters=parameters, return_annotation=found.empty)


def described(name, value):
    if isinstance(value, enum.EnumMeta):
        return [f"{name}.{member.name} = {member.value!r}" for member in value]
    lines = [f"{name}{signature(value)}"]
    for method, function in vars(value).items() if inspect.isclass(value) else ():
        if inspect.isfunction(function) and not method.startswith("_"):
            lines += described(f"{name}.{method}", function)
    return lines


def lines_of(module_name):
    module, top = (importlib.import_module(name) for name in (module_name, MODULES[0]))
    lines = []
    for name in sorted(module.__all__):
        value = getattr(module, name)
        again = module is not top and value is getattr(top, name, None)
        lines += [f"{name}, as in {top.__name__}"] if again else described(name, value)
    return lines


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures_are_as_recorded(module):
    if module.endswith("transformers"):
        pytest.importorskip("transformers")
    sections = (section.splitlines() for section in RECORD.read_text().split("\n\n"))
    recorded = {heading: lines for heading, *lines in sections}
    assert lines_of(module) == recorded[f"[{module}]"]


_IMPORTS = """
import importlib, sys, torch

def refuse(*args, **kwargs):
    raise AssertionError("an import asked about the GPU")

for name in ("_lazy_init", "is_available", "device_count", "get_device_properties"):
    setattr(torch.cuda, name, refuse)
before = set(sys.modules)
for module in sys.argv[1:]:
    importlib.import_module(module)
heavy = {"triton", "transformers", "torch._dynamo", "flash_mla_rocm._native"}
assert not heavy & (set(sys.modules) - before), heavy & (set(sys.modules) - before)
"""


def test_importing_asks_nothing_of_a_gpu_and_loads_no_compiler():
    modules = [name for name in MODULES if not name.endswith("transformers")]
    subprocess.run([sys.executable, "-c", _IMPORTS, *modules], cwd=RECORD.parents[1], check=True)


if __name__ == "__main__":
    sections = ("\n".join([f"[{module}]", *lines_of(module)]) for module in MODULES)
    RECORD.write_text("\n\n".join(sections) + "\n")
