PYTHON ?= $(if $(shell command -v python3.15),python3.15,python3)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --only-binary :all: -c constraints.txt

.PHONY: demo test lint bench

demo: .venv/product
	$(BIN)/tierwise demo $(ARGS)

test: .venv/development
	$(BIN)/pytest -n auto --dist loadfile $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/development
	$(BIN)/python -m benchmarks.hop $(ARGS)

# An environment that an older release made with another interpreter is replaced.
.venv/created: .python-version
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit( \
	  "tierwise needs Python 3.15 or later, not %d.%d: run make PYTHON=/path/to/python3.15" \
	  % sys.version_info[:2])'
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/product: pyproject.toml constraints.txt .venv/created
	$(INSTALL) -e .
	touch $@

.venv/development: pyproject.toml constraints.txt .venv/created
	$(INSTALL) -e '.[dev]'
	touch $@
