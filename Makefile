PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test unit install check

demo: .venv/.core
	$(BIN)/deepspeed --quiet dstrain/train_net.py --config_file model_configs/demo/classification.yaml --timestamp

test: .venv/.operators
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

unit: .venv/.all
	$(BIN)/pytest -n 2 --dist loadfile tests/unit

install: .venv/.all

check: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.operators: .venv/.all
	$(BIN)/python tests/support/operators.py
	touch $@

.venv/.all: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[s3,lm,fp8,meshes,metrics,onnx,wandb,mlflow,bench,dev]'
	touch $@ .venv/.core
