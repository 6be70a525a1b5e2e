# Not 3.15, for which ale-py, lz4 and onnxruntime have no builds yet.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# Which build of torch: auto, cpu, cuda (PyPI's), or one of PyTorch's own, such as cu130.
TORCH ?= auto
PIN := $(shell grep '^torch==' requirements.txt)
# Where the CPU does the work and has bfloat16 instructions, these save a third of the time. Elsewhere they can cost much.
QUICK = $(shell grep -qsw avx512_bf16 /proc/cpuinfo && [ $$(nproc) -gt 1 ] && ! nvidia-smi -L >/dev/null 2>&1 \
    && echo --precision bf16 --threads 2)

.PHONY: pong install test wheels check results

pong: install
	$(BIN)/python algos/fqf_atari.py --env-id PongNoFrameskip-v4 --preset fast --total-timesteps 500_000 $(QUICK) $(ARGS)

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download -q --no-deps --only-binary :all: --dest build/wheels \
	    $(foreach glibc,2014 _2_17 _2_27 _2_28,--platform manylinux$(glibc)_x86_64) -r requirements-offline.txt

check: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

results: install
	rm -rf build/results && $(BIN)/python benchmark/report.py benchmark/results.toml --out build/results
	rm -rf docs/results && mkdir docs/results && cd build/results && cp report.md runs.csv *.png ../../docs/results

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { echo "Python 3.14 is needed: install it, or set PYTHON"; false; }
	$(PYTHON) -m venv $(VENV)

# On Linux, PyPI's torch brings gigabytes of CUDA. So `auto` keeps a torch that is there, and else takes a CPU build on a
# machine with no GPU, unless that may be a cluster's login node. A named build is looked for where pip already looks,
# then at PyTorch's own index.
$(VENV)/.torch-$(TORCH): requirements.txt | $(BIN)/pip
	@set -e; build=$(TORCH); \
	if [ $$build != auto ]; then $(BIN)/pip uninstall -qy torch 2>/dev/null; rm -f $(VENV)/.torch-[!a]*; \
	elif ! { $(BIN)/pip show -q torch || nvidia-smi -L || command -v sbatch; } >/dev/null 2>&1; then build=cpu; fi; \
	if [ "$$(uname)" = Linux ] && [ $$build != auto ] && [ $$build != cuda ]; then \
	    $(BIN)/pip install -q --no-deps "$(PIN)+$$build" 2>/dev/null \
	    || $(BIN)/pip install -q --no-deps --retries 1 "$(PIN)+$$build" --index-url https://download.pytorch.org/whl/$$build \
	    || { echo "No $$build build of torch was found."; [ $(TORCH) = auto ]; }; \
	fi
	@touch $@

# Box2D has no build for Python 3.14, and pip's isolated build would not find swig.
$(VENV)/.box2d: | $(BIN)/pip
	$(BIN)/pip install -q swig setuptools
	PATH="$$(cd $(BIN) && pwd):$$PATH" $(BIN)/pip install -q --no-build-isolation box2d-py==2.3.8 && touch $@ \
	    || echo "Box2D did not compile. Only LunarLander and its kin need it: install a C++ compiler, then run make install."

$(VENV)/.installed: $(VENV)/.torch-$(TORCH) $(VENV)/.box2d pyproject.toml
	$(BIN)/pip install -q -r requirements.txt
	$(BIN)/pip install -q --no-deps --editable .
	@$(BIN)/python -c 'import torch; print("Installed torch", torch.__version__, "with" if torch.version.cuda else "without", "CUDA. For another build: make install TORCH=cpu, cuda or cu130")'
	@touch $@

$(VENV)/.installed-dev: requirements-dev.txt $(VENV)/.installed
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
