PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
LOWEST := build/lowest
PYTEST := pytest -q -n auto --maxprocesses 4
KERNEL_SOURCES := $(shell find quantize_tool/runtime/kernels -type f)

.PHONY: demo test test-slow test-lowest lint

demo: $(INSTALLED)
	$(BIN)/python -m sample_models.fashion_mnist build/demo
	$(BIN)/quantize-tool convert sample_models/cnn.pt --model sample_models/cnn.py:ResidualCNN \
		--scheme ttq --data build/demo/train.npz --eval-data build/demo/test.npz --epochs 0 \
		-o build/demo/cnn.ttq.onnx

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "not slow and not deployment"

test-slow: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "slow and not deployment"

# The quick tests on the oldest release that pyproject.toml allows of each dependency, in a venv
# of their own. Those that import a model library are left out, as it needs newer ones.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	sed -n '/^dependencies/,/^hubs/s/.*"\(.*\)>=\(.*\)".*/\1==\2/p' pyproject.toml > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install -q -c $(LOWEST)/pins.txt -e ".[audio,test]"
	OMP_NUM_THREADS=1 $(LOWEST)/bin/$(PYTEST) -m "not slow" --ignore tests/deployment \
		$$(grep -rlE '^ *(import|from) (qonnx|timm|torchvision|transformers|benchmarks.zoo)' tests --include '*.py' \
			| sed 's|/conftest.py||; s|^|--ignore=|')

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml setup.py $(KERNEL_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
