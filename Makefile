PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench lint install torch lock

demo: install
	$(BIN)/nccl-tuner demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

bench: torch
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ONLY)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --python-version 3.10 tuner/nccl_tuner --exclude /learning/
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock $(wildcard tuner/nccl_tuner/plugin/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock --editable .
	touch $@

# The hook's tests are skipped without PyTorch.
torch: install
	$(BIN)/pip install --quiet torch==2.13.0

# Needs uv.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --quiet --output-file requirements.lock
