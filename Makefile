PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Which build of torch: auto, cpu, cuda (PyPI's), or one of PyTorch's own, such as cu126 for GPUs before the T4.
TORCH ?= auto
PINS ?= requirements.txt
# The Python of the machine that `make wheels` is for.
FOR_PYTHON ?= 3.12
PIN := $(shell grep '^torch==' $(PINS))
# Where the CPU does the work and has bfloat16 instructions, these save a third of the time. Elsewhere they can cost much.
QUICK = $(shell grep -qsw avx512_bf16 /proc/cpuinfo && [ $$(nproc) -gt 1 ] && ! nvidia-smi -L >/dev/null 2>&1 \
    && echo --precision bf16 --threads 2)

.PHONY: pong install test floors wheels check results

pong: install
	$(BIN)/python algos/fqf_atari.py --env-id PongNoFrameskip-v4 --preset fast --total-timesteps 500_000 $(QUICK) $(ARGS)

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# Every script learns, resumes and opens its stored files; and the runner checks, sweeps and reports.
QUICK_TESTS = known_episodes.py::test_reward_belongs_to_its_action resume.py::test_a_paused_run_ends_as_an_unbroken_one \
    formats.py::test_model_config_and_result_open check.py sweep.py report.py

# The oldest versions that pyproject.toml allows, in an environment of their own.
floors:
	$(MAKE) install VENV=build/floors PINS=requirements-floors.txt
	build/floors/bin/pytest -n auto --maxprocesses 8 $(addprefix tests/test_,$(QUICK_TESTS)) $(ARGS)

wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download -q --no-deps --only-binary :all: --python-version $(FOR_PYTHON) --dest build/wheels \
	    $(foreach glibc,2014 _2_17 _2_27 _2_28,--platform manylinux$(glibc)_x86_64) -r requirements-offline.txt

check: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

results: install
	rm -rf build/results && $(BIN)/python benchmark/report.py benchmark/results.toml --out build/results
	rm -rf docs/results && mkdir docs/results && cd build/results && cp report.md runs.csv *.png ../../docs/results

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

# On Linux, PyPI's torch brings gigabytes of CUDA. So `auto` keeps a torch that is there, and else takes a CPU build on a
# machine with no GPU, unless that may be a cluster's login node. A named build is looked for where pip already looks,
# then at PyTorch's own index.
$(VENV)/.torch-$(TORCH): $(PINS) | $(BIN)/pip
	@set -e; build=$(TORCH); \
	if [ $$build != auto ]; then $(BIN)/pip uninstall -qy torch 2>/dev/null; rm -f $(VENV)/.torch-[!a]*; \
	elif ! { $(BIN)/pip show -q torch || nvidia-smi -L || command -v sbatch; } >/dev/null 2>&1; then build=cpu; fi; \
	if [ "$$(uname)" = Linux ] && [ $$build != auto ] && [ $$build != cuda ]; then \
	    $(BIN)/pip install -q --no-deps "$(PIN)+$$build" 2>/dev/null \
	    || $(BIN)/pip install -q --no-deps --retries 1 "$(PIN)+$$build" --index-url https://download.pytorch.org/whl/$$build \
	    || { echo "No $$build build of torch was found."; [ $(TORCH) = auto ]; }; \
	fi
	@touch $@

$(VENV)/.installed: $(VENV)/.torch-$(TORCH) pyproject.toml
	$(BIN)/pip install -q -r $(PINS)
	$(BIN)/pip install -q --no-deps --editable .
	@$(BIN)/python -c 'import torch; print("Installed torch", torch.__version__, "with" if torch.version.cuda else "without", "CUDA. For another build: make install TORCH=cpu, cuda or cu126")'
	@$(BIN)/python -c 'import Box2D' 2>/dev/null \
	    || echo "This platform has no build of Box2D, which only LunarLander and its kin need. To compile one: apt install swig && pip install box2d-py"
	@touch $@

$(VENV)/.installed-dev: requirements-dev.txt $(VENV)/.installed
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
