PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
REHEARSAL_PYTHON ?= python3.12
REHEARSAL_VENV ?= $(HOME)/.cache/raysuite-gpu-bundle/rehearsal

# tests/conftest.py assigns the groups, and orders them so that two processes finish together.
IN_PARALLEL := --numprocesses=2 --dist=loadgroup --no-loadscope-reorder

# The tests start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-fast test-faults faults lint docs gpu-bundle gpu-bundle-rehearsal

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.lock .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/raysuite demo --out runs/demo --overwrite

# Where TextFlint or SeaweedFS cannot be set up, their tests skip. In CI they fail.
test: install
	-$(BIN)/raysuite setup
	-$(MAKE) $(BIN)/weed
	$(BIN)/pytest $(IN_PARALLEL) -m "not fault_injection"

test-fast: install
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow"

# Every kind of fault test, with two of the seeded kill sequences. `faults` runs all eight.
test-faults: install $(BIN)/weed
	$(BIN)/pytest tests/cluster/test_faults.py

faults: install $(BIN)/weed
	$(BIN)/pytest tests/cluster/test_faults.py --all-faults

# SeaweedFS is the tests' S3 server.
$(BIN)/weed:
	micromamba create -q -y -p $(CURDIR)/.venv/seaweedfs -c conda-forge seaweedfs
	ln -s ../seaweedfs/bin/weed $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/settings_page.py > docs/settings.md
	$(BIN)/python docs/api_page.py > docs/python-api.md

gpu-bundle:
	$(PYTHON) scripts/gpu_bundle/pack.py build/gpu-bundle

# Runs the bundle on the CPU, with no packages but those that the GPU machine has.
gpu-bundle-rehearsal: gpu-bundle $(REHEARSAL_VENV)/.installed
	PATH="$(REHEARSAL_VENV)/bin:$$PATH" PYTHONPATH= CUDA_VISIBLE_DEVICES= \
		build/gpu-bundle/run.sh build/gpu-bundle-rehearsal.log $(REHEARSAL_ARGS)

$(REHEARSAL_VENV)/.installed: scripts/gpu_bundle/machine-requirements.txt
	$(REHEARSAL_PYTHON) -m venv $(REHEARSAL_VENV)
	$(REHEARSAL_VENV)/bin/python -m pip install --quiet --requirement $<
	touch $@
