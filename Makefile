# Every target does its own set-up in build/venv, and keeps a torch that PYTHON already has.
PYTHON ?= python3
BIN := build/venv/bin
BACKENDS ?= native triton
EMULATE := env -u TRITON_INTERPRET $(BIN)/python -m tests.cdna

.PHONY: demo info test test-rocm test-release lint native environment clean
.NOTPARALLEL:

demo: native
	@$(BIN)/python -m flash_mla_rocm demo $(ARGS)

info: native
	@$(BIN)/python -m flash_mla_rocm info

test: environment
	@$(BIN)/python -m build_support.dependencies test test-triton
	@$(BIN)/python -m build_support.native
	@$(BIN)/python -m build_support.run_tests $(ARGS)

# Executes the HIP and Triton kernels on the emulator. Unlike `test`, it fails without a compiler.
test-rocm: environment
	@$(BIN)/python -m build_support.dependencies test test-triton
	@$(BIN)/python -m pytest -q tests/test_cdna_emulator.py tests/test_cdna_counts.py
	@for backend in $(BACKENDS); do for arch in gfx90a gfx942 gfx950; do \
		$(EMULATE) $$arch --backend $$backend $(ARGS) || exit; \
		$(if $(ARGS),,$(EMULATE) $$arch --backend $$backend --suite || exit;) \
	done; done
	@$(if $(ARGS),,$(BIN)/python -m tests.cdna.resources --check)

# Installs by every route, and tests on other releases of torch. STEPS chooses some of that alone.
test-release: environment $(if $(STEPS),,test-rocm)
	@$(BIN)/python -m build_support.dependencies release
	@$(BIN)/python -m build_support.release $(STEPS)

# The linters' programs may lie in PYTHON's environment, so they are reached as modules.
lint: environment
	@$(BIN)/python -m build_support.dependencies lint
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	find csrc tests -type f \( -name '*.cu' -o -name '*.hip' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h' \) -exec \
		$(BIN)/python -c 'import clang_format; clang_format.clang_format()' --dry-run --Werror {} +
	$(BIN)/python -m mypy

native: environment
	@$(BIN)/python -m build_support.dependencies
	@$(BIN)/python -m build_support.native

environment:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 10) and sys.exit("error: PYTHON must be 3.10 or later")'
	@$(PYTHON) -m build_support.environment

clean:
	rm -rf build dist *.egg-info flash_mla_rocm/_native*.so
