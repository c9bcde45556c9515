# Use another torch beside the default one with, for example, `make test-capture TORCH=torch==2.9.1 VENV=.venv-2.9`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
PACKAGES ?= --editable '.[dev]'
WORKERS ?= 2
# The oldest and the newest supported torch. CI names only the newest.
STANDIN_TORCHES ?= 2.9.1 2.14.1
# Whichever Python has the GPU's torch. Nothing is installed into it, so no network is needed.
GPU_PYTHON ?= $(firstword $(wildcard $(VENV)/bin/python) $(PYTHON))

# Modules are compiled when first imported, which is far sooner done than all of them by pip, and must then be kept.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(firstword $(shell echo '$(TORCH)' $(PACKAGES) | cksum))
SCANNER := src/stepscope/ingest/formats/kineto/libscanner.so
SCANNER_SOURCE := $(dir $(SCANNER))scanner.c
WEB_INSTALLED := web/node_modules/.package-lock.json
CAPTURE_TESTS := $(addprefix tests/,harm recording compiler api compat memory flight frameworks on_ray ranks/test_gloo_jobs.py \
	findings/test_on_runs.py costs/test_against_torch.py reading/test_against_torch.py)

.PHONY: install environment demo test test-all test-capture test-gpu test-standin on-standin lint docs site bundle

demo: $(INSTALLED)
	$(BIN)/stepscope run examples/train.py

test: $(INSTALLED)
	$(BIN)/pytest -n $(WORKERS) --dist worksteal --quick

test-all: $(INSTALLED)
	$(BIN)/pytest -n $(WORKERS) --dist worksteal

# The tests that record with torch, which are those that another version of it can break.
test-capture: $(INSTALLED)
	$(BIN)/pytest -n $(WORKERS) --dist worksteal --quick $(CAPTURE_TESTS)
	$(BIN)/pytest -m slow tests/flight/test_against_profiler.py tests/recording/test_untried_torch.py -k 'compiled or every'

test-gpu: $(SCANNER)
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) -m pytest -n 4 --dist loadfile tests/gpu \
		--session-timeout 540 --tb line --junitxml gpu-results.xml -o junit_family=xunit1 -o timeout_func_only=true

# `===` rules out a build for the CPU of the same version.
test-standin:
	set -e; for each in $(STANDIN_TORCHES); do $(MAKE) on-standin TORCH=torch===$$each VENV=.venv-standin-$$each; done

on-standin: $(INSTALLED)
	$(BIN)/python tests/standin -m pytest -n $(WORKERS) --dist worksteal tests/gpu

environment: $(INSTALLED)

install: $(INSTALLED) $(WEB_INSTALLED)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm --prefix web run --silent check

# Much of the reference is made from the declarations in the source.
docs: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m reference

site: $(INSTALLED)
	$(BIN)/zensical build --strict

# The report's script and style are committed, so that installing needs no Node.
bundle: $(WEB_INSTALLED)
	npm --prefix web run --silent format
	npm --prefix web run --silent build

# Installing builds it too. This is for a machine on which nothing can be installed.
$(SCANNER): $(SCANNER_SOURCE)
	$(CC) -O2 -shared -fPIC $< -o $@

$(WEB_INSTALLED): web/package-lock.json
	npm --prefix web ci --ignore-scripts --no-audit --no-fund

# Installing compiles the scanner.
$(INSTALLED): pyproject.toml hatch_build.py $(SCANNER_SOURCE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile '$(TORCH)' $(PACKAGES)
	rm -f $(VENV)/installed-*
	touch $@
