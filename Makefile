PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TORCH := $(shell grep '^torch==' requirements/dev.txt)

.PHONY: setup lint test test-all matrix demo bench clean

setup: $(READY)

# PyPI's Linux build of PyTorch brings gigabytes of CUDA, so look for a CPU build first:
# among pip's local wheels, then on PyTorch's own index.
$(READY): pyproject.toml $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --no-index $(TORCH) 2>/dev/null \
		|| $(BIN)/pip install --quiet --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu $(TORCH) \
		|| echo "No CPU build of PyTorch found; taking PyPI's."
	$(BIN)/pip install --quiet -r requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps -r requirements/no-deps.txt -e .
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 --dist loadfile -q -m "not slow"

test-all: lint
	$(BIN)/pytest -n 2 --dist loadfile -q

# The edges of the supported versions. It needs micromamba, for each Python and for CPU builds of PyTorch.
MATRIX ?= $(basename $(notdir $(wildcard requirements/matrix/*.yml)))
matrix: $(MATRIX:%=matrix-%)

matrix-%: .matrix/%/.ready
	for backend in tensorflow torch jax; do KERAS_BACKEND=$$backend .matrix/$*/bin/pytest -q tests/matrix || exit 1; done
	.matrix/$*/bin/pytest -q tests/compiler/cpu/test_arithmetic.py tests/compiler/cpu/test_loops.py
	$(if $(filter numpy1,$*),,.matrix/$*/bin/pytest -q -m "not slow" tests/ci tests/notebooks)

# The constraint fails the build if installing gradmend would replace a package that is there.
.PRECIOUS: .matrix/%/.ready
.matrix/%/.ready: requirements/matrix/%.yml pyproject.toml
	micromamba create --yes --quiet --prefix $(CURDIR)/.matrix/$* --file $<
	.matrix/$*/bin/python -m pip list --format=freeze > .matrix/$*/before.txt
	.matrix/$*/bin/python -m pip install --quiet --constraint .matrix/$*/before.txt -e .
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

bench: setup
	$(BIN)/python -m benchmarks

clean:
	rm -rf .venv .matrix build dist .mypy_cache .pytest_cache .ruff_cache .hypothesis
