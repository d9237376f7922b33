PYTHON ?= python3
VENV ?= .venv
CORES ?= 4
# PYTHON: 3.14 needs a C compiler, and the locked torch has no build for 3.15.
# STUDY: a study file. TORCH: another torch build, such as cpu or cu126. TORCH_VERSION: another release.
TORCH_INDEX ?= $(if $(TORCH),https://download.pytorch.org/whl/$(TORCH))
DATA ?= data

BIN = $(VENV)/bin
INSTALL = $(PYTHON) tools/install.py "$(VENV)" --torch-index "$(TORCH_INDEX)" --torch-version "$(TORCH_VERSION)"
HAS_CARD = $(shell "$(BIN)/python" -c "from devicebench.devices.hardware import visible_gpus; print(*visible_gpus().models)")
CARD = $(if $(HAS_CARD),,PYTHONPATH="$(CURDIR)/tools/simcuda" SIMCUDA_CARDS=2 SIMCUDA_MIB=4096 SIMCUDA_SPEED=0.1)
# Collecting only the files that use a marker saves importing the others.
FILES_WITH = $(shell grep -rl --include="test_*.py" mark.$(1) tests | sort)
PROTECTION_TESTS = -n 2 -m "not slow" tests/sandbox $(patsubst %,tests/commands/test_command_%.py,protection network reruns)

.PHONY: run install install-dev lock test test-protection test-gpu test-system lint format bench gpu-check

run: install
	@"$(BIN)/devicebench" run --cores $(CORES) $(if $(STUDY),--configfile "$(STUDY)")

install:
	@$(INSTALL)

install-dev:
	@$(INSTALL) --dev

# Keeps the versions that still fit pyproject.toml. ARGS=--upgrade or ARGS="--upgrade-package NAME" takes newer ones.
lock:
	$(PYTHON) tools/lock.py $(ARGS)

# Side by side, OpenMP's threads must sleep while they wait, or they spin on each other's cores.
test: install-dev
	"$(BIN)/pytest" -m alone $(call FILES_WITH,alone)
	OMP_WAIT_POLICY=PASSIVE "$(BIN)/pytest" -m "not (system or slow or alone or gpu)" -n 3 --dist loadfile --no-loadscope-reorder

# As in Docker, and then as under gVisor or an old kernel.
test-protection: install-dev
	$(PYTHON) tools/like_docker.py "$(BIN)/pytest" $(PROTECTION_TESTS)
	$(PYTHON) tools/like_docker.py --no-landlock "$(BIN)/pytest" $(PROTECTION_TESTS)

# On this machine's card or, with none, on two small simulated ones. Without a usable card the tests would only skip.
test-gpu: install-dev
	$(CARD) "$(BIN)/python" -c "import torch; print('Testing on', torch.cuda.get_device_name())"
	$(CARD) OMP_WAIT_POLICY=PASSIVE "$(BIN)/pytest" -m gpu $(call FILES_WITH,gpu) -n 2 --dist loadgroup --durations 10

test-system: install-dev
	OMP_WAIT_POLICY=PASSIVE "$(BIN)/pytest" -m "system or slow" -n 2 --dist loadgroup --durations 10

lint: install-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache
	PATH="$(abspath $(BIN)):$$PATH" snakefmt --check Snakefile workflow/rules
	"$(BIN)/snakemake" --lint

format: install-dev
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .
	PATH="$(abspath $(BIN)):$$PATH" snakefmt Snakefile workflow/rules
	"$(BIN)/python" -m devicebench.config.schema > workflow/schemas/study.schema.json
	"$(BIN)/python" tools/manual.py docs/*.md

bench: install
	"$(BIN)/python" benchmarks/speed.py "$(DATA)" $(ARGS)

# Installs nothing, so that it works offline: it uses the environment if there is one, or else PYTHON.
gpu-check:
	$(if $(wildcard $(BIN)/python),"$(BIN)/python",$(PYTHON)) tools/gpu_check.py $(if $(wildcard $(DATA)/[Mm][Nn][Ii][Ss][Tt]*),"$(DATA)") $(ARGS)
