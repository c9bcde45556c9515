# Use another torch with, for example, `make test TORCH=torch==2.9.1`.
PYTHON ?= python3
TORCH ?= torch==2.13.0

# Modules are compiled when first imported, which is far sooner done than all of them by pip, and must then be kept.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
INSTALLED := .venv/installed-$(firstword $(shell echo '$(TORCH)' | cksum))
WEB_INSTALLED := web/node_modules/.package-lock.json

.PHONY: install demo test test-all lint bundle

demo: $(INSTALLED)
	$(BIN)/stepscope run examples/train.py

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal --quick

test-all: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal

install: $(INSTALLED) $(WEB_INSTALLED)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm --prefix web run --silent check

# The report's script and style are committed, so that installing needs no Node.
bundle: $(WEB_INSTALLED)
	npm --prefix web run --silent format
	npm --prefix web run --silent build

$(WEB_INSTALLED): web/package-lock.json
	npm --prefix web ci --ignore-scripts --no-audit --no-fund

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile '$(TORCH)' --editable '.[dev]'
	rm -f .venv/installed-*
	touch $@
