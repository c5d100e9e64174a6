PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install test lint bench gpu-check
.PHONY: train-caption train-instruct train-video train-dpo train-grpo
.PHONY: train-detect train-region train-segment train-hybrid

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@

train-caption train-dpo train-grpo: train-%: install
	$(BIN)/python recipes/$*.py $(ARGS)

train-video: install
	$(BIN)/python recipes/caption.py --sample video $(ARGS)

train-instruct: install
	$(BIN)/deepspeed recipes/instruct.py $(ARGS)

train-detect: install
	$(BIN)/python recipes/instruct.py --sample detect $(ARGS)

train-region train-segment: train-%: install
	$(BIN)/python recipes/ground.py --sample $* $(ARGS)

train-hybrid: install
	$(BIN)/python recipes/ground.py $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.compare $(ARGS)

# It installs nothing, so that it runs without a network, and takes the Python at hand if there is no .venv.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu.check $(ARGS)

# Tiny models gain nothing from a second thread, and a file's tests share their fixtures.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
