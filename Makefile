PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := $(shell grep '^torch==' requirements.txt)

.PHONY: pong install test check results

pong: install
	$(BIN)/python algos/fqf_atari.py --env-id PongNoFrameskip-v4 --preset fast $(ARGS)

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

check: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

results: install
	rm -rf build/results && $(BIN)/python benchmark/report.py benchmark/results.toml --out build/results
	rm -rf docs/results && mkdir docs/results && cd build/results && cp report.md runs.csv *.png ../../docs/results

# On Linux, PyPI's torch brings gigabytes of CUDA. Without a GPU, first look for a CPU build: where pip already looks,
# then at PyTorch's own index.
$(VENV)/.installed: requirements.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	    $(BIN)/pip install -q --no-deps '$(TORCH)+cpu' 2>/dev/null \
	    || $(BIN)/pip install -q --no-deps --retries 1 '$(TORCH)+cpu' --index-url https://download.pytorch.org/whl/cpu \
	    || echo "No CPU build of torch was found; taking the default one."; \
	fi
	$(BIN)/pip install -q -r requirements.txt
	touch $@

$(VENV)/.installed-dev: requirements-dev.txt $(VENV)/.installed
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
