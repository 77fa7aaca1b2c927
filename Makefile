PYTHON ?= python3
PROMPT ?= Write a Python function that checks whether a number is prime, and explain it briefly.
export PROMPT

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
CPU_TORCH := torch==2.13.0+cpu

NEED_GPU = @$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and \
	f"torch {torch.__version__} sees no GPU. If nvidia-smi does, run make clean and try again.")'
# The KV caches are small, so that transformers' copy of the weights fits beside the fleet.
ON_GPU := --target-device cuda --draft-device cuda --target-kv-cache-gb 2 --draft-kv-cache-gb 0.5
CHAT ?= chat
JSON ?= json

.PHONY: run test test-slow test-gpu install lint bench bench-gpu chaos soak clean

run: install
	$(BIN)/specfleet generate --temperature 0 --max-tokens 256 $(ARGS) -- "$$PROMPT"

test: install .venv/.triton
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2 --dist loadfile -m 'not gpu and not slow' $(ARGS)

test-slow: install .venv/.triton
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2 --dist loadfile -m 'slow and not gpu' $(ARGS)

test-gpu: install
	$(NEED_GPU)
	$(BIN)/python -m pytest -m gpu $(ARGS)

install: .venv/.installed

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/specfleet bench chat
	$(BIN)/specfleet bench json

bench-gpu: install
	$(NEED_GPU)
	@mkdir -p build
	$(BIN)/specfleet bench '$(CHAT)' $(ON_GPU) --save build/chat.json --transformers-dtype auto \
		--modes auto,plain,transformers,transformers-assisted $(ARGS); chat=$$?; \
	$(BIN)/specfleet bench '$(JSON)' $(ON_GPU) --save build/json.json $(ARGS) && exit $$chat

chaos: install
	$(BIN)/python -m chaos $(ARGS)

soak: install
	$(BIN)/python -m chaos.soak $(ARGS)

clean:
	rm -rf .venv build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

# On Linux the default torch brings gigabytes of CUDA libraries. Without a GPU, take the CPU
# build: from the index that pip is set up with if that has it, and else from PyTorch's own.
.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "specfleet needs Python 3.11 or newer; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@if [ "$$(uname -s)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		echo "No GPU found: installing the CPU build of torch"; \
		$(PIP) --no-deps '$(CPU_TORCH)' 2>/dev/null || \
		$(PIP) --no-deps '$(CPU_TORCH)' --index-url https://download.pytorch.org/whl/cpu; \
	fi
	$(PIP) --editable '.[dev]'
	@touch $@

# Large, and of no use to a CPU but for the tests.
.venv/.triton: .venv/.installed
	$(PIP) --editable '.[triton]'
	@touch $@
