PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint requirements.lock

# Packages are installed without bytecode, so Python must be allowed to store it on first use.
unexport PYTHONDONTWRITEBYTECODE

# ARGS goes to the command, as in: make demo ARGS="--nodes 500 --listen 127.0.0.1:8080"
.PHONY: help demo test test-quick test-koordinator lint check-install bench lock

help:
	@echo "make demo              run koordui against a generated cluster"
	@echo "make test              run all the tests but those that need Koordinator"
	@echo "make test-quick        run the tests that need no cluster and no browser"
	@echo "make test-koordinator  compare with the real Koordinator programs in KOORDUI_KOORDINATOR_BIN"
	@echo "make lint              check the style and types of Python, templates, JavaScript and CSS (needs npm)"
	@echo "make check-install     install from a wheel and from git, and run the demo with each"
	@echo "make bench             run the benchmarks"
	@echo "make lock              bring requirements.lock in line with pyproject.toml (needs uv)"

demo: .venv/.run
	@exec $(BIN)/koordui demo $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n auto $(ARGS)

test-quick: .venv/.dev
	$(BIN)/python -m pytest -n logical -m "pure or database" $(ARGS)

test-koordinator: .venv/.dev
	$(BIN)/python -m pytest -rfEsx tests/koordinator $(ARGS)

lint: .venv/.dev node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/djlint --lint templates
	node_modules/.bin/biome lint --error-on-warnings
	node_modules/.bin/tsc

check-install: .venv/.dev
	$(BIN)/python -m pytest tests/operations/installs.py $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		--output-file requirements.lock pyproject.toml

.venv/.made:
	@$(or $(PYTHON),false) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "koordui needs Python 3.11 or newer. Install one, or name it: make PYTHON=/path/to/python3.11" >&2; exit 1; }
	@$(PYTHON) -m venv .venv
	@touch $@

.venv/.run: .venv/.made pyproject.toml requirements.lock
	@echo "Installing koordui into .venv..."
	@$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.made pyproject.toml requirements.lock
	@echo "Installing koordui and its development tools into .venv..."
	@$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.run

node_modules/.installed: package.json package-lock.json
	npm ci --no-audit --no-fund --loglevel=error
	@touch $@
