PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
KERNEL_SOURCES := $(shell find quantize_tool/runtime/kernels -type f)

.PHONY: demo test lint

demo: $(INSTALLED)
	$(BIN)/python -m sample_models.fashion_mnist build/demo
	$(BIN)/quantize-tool convert sample_models/cnn.pt --model sample_models/cnn.py:ResidualCNN \
		--scheme ttq --data build/demo/train.npz --eval-data build/demo/test.npz --epochs 2 \
		-o build/demo/cnn.ttq.onnx

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 -m "not deployment"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml setup.py $(KERNEL_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
