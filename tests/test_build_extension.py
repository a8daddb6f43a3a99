"""The build itself, by the real compiler, on a stand-in for csrc/ that compiles in seconds."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from build_support import ROOT, BuildError
from build_support.extension import FILE_NAME, ExtensionBuild
from build_support.toolchain import find_clang, find_nvcc, toolchain_for

needs_nvcc = pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")
needs_clang = pytest.mark.skipif(find_clang() is None, reason="needs clang")

SOURCES = {
    "answer.h": "constexpr int kAnswer = 42;\n",
    "a/kernel.cu": '#include "../answer.h"\nint answer() { return kAnswer; }\n',
    "b/kernel.cu": "__global__ void clear(int* x) { *x = 0; }\n",
    "a/kernel.hip": '#include "../answer.h"\nint answer() { return -kAnswer; }\n',
    "bindings.cpp": """
        #include <Python.h>
        int answer();
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native"};
        PyMODINIT_FUNC PyInit__native() {
          PyObject* module = PyModule_Create(&definition);
          PyModule_AddStringConstant(module, "arch", FLASH_MLA_ROCM_ARCH);
          PyModule_AddIntConstant(module, "answer", answer());
          return module;
        }
    """,
}


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "a project"
    for name, text in SOURCES.items():
        path = root / "csrc" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


def module_says(folder):
    script = "import _native; print(_native.arch, _native.answer)"
    return subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True).strip()


@pytest.mark.compile
@needs_nvcc
def test_only_what_changed_is_compiled_again(project, capsys):
    toolchain = toolchain_for(("sm90a",))

    def compiled(root, toolchain=toolchain):
        ExtensionBuild(toolchain, root).build(root / FILE_NAME)
        return set(re.findall(r"\] csrc/(\S+):", capsys.readouterr().out))

    assert compiled(project) == {"a/kernel.cu", "b/kernel.cu", "bindings.cpp"}
    assert module_says(project) == "sm90a 42"

    root = project.rename(project.with_name("moved"))
    header = root / "csrc" / "answer.h"
    header.touch()
    assert compiled(root) == set()

    header.write_text("constexpr int kAnswer = oops;\n")
    with pytest.raises(BuildError, match='"oops" is undefined'):
        compiled(root)
    assert module_says(root) == "sm90a 42"

    header.write_text("constexpr int kAnswer = 7;\n")
    assert compiled(root) == {"a/kernel.cu"}
    assert module_says(root) == "sm90a 7"

    other_flags = toolchain._replace(device_flags=(*toolchain.device_flags, "-lineinfo"))
    assert compiled(root, other_flags) == {"a/kernel.cu", "b/kernel.cu"}


@pytest.mark.parametrize(
    ("arch", "says"),
    [
        ("none", None),
        pytest.param("sm90a", "sm90a 42", marks=[pytest.mark.compile, needs_nvcc]),
        pytest.param(
            "gfx90a;gfx942", "gfx90a;gfx942 -42", marks=[pytest.mark.compile, needs_clang]
        ),
    ],
)
def test_a_wheel_builds_from_the_source_distribution(arch, says, project, tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "LICENSE"):
        shutil.copy(ROOT / name, project)
    for name in ("build_support", "flash_mla_rocm"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("*.so"))
    (project / "README.md").touch()

    def make(kind, folder):
        script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
        environ = os.environ | {"FLASH_MLA_ROCM_ARCH": arch}
        subprocess.run([sys.executable, "-c", script], cwd=folder, env=environ, check=True)
        (made,) = (folder / "dist").iterdir()
        return made

    with tarfile.open(make("sdist", project)) as sdist:
        sdist.extraction_filter = getattr(tarfile, "data_filter", None)
        sdist.extractall(tmp_path / "sdist")
    (unpacked,) = (tmp_path / "sdist").iterdir()
    with zipfile.ZipFile(make("wheel", unpacked)) as wheel:
        wheel.extractall(tmp_path / "site")

    package = tmp_path / "site" / "flash_mla_rocm"
    assert {path.name.split("-")[0] for path in package.parent.iterdir()} == {"flash_mla_rocm"}
    assert (package / "py.typed").exists()
    assert (package / "cli" / "demo.py").exists()
    if arch == "none":
        assert not list(package.glob("*.so"))
    else:
        assert module_says(package) == says
