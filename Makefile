# Each target builds .venv first if it is missing or outdated. To use an environment of your own, such as conda's:
#   make reproduce VENV="$CONDA_PREFIX"
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.rcl-installed
export PATH := $(BIN):$(PATH)
export JUPYTER_PREFER_ENV_PATH := 1

.PHONY: reproduce report profiles experiments verify test lab bench lock dvc-ready

reproduce: dvc-ready
	"$(BIN)/dvc" repro
	@echo "Open $(CURDIR)/reports/quick/report.html"

report: $(READY)
	"$(BIN)/python" -m benchmarks.headline
	"$(BIN)/python" -m rcl_core.pipeline report

# Run it after editing dvc.yaml or adding a profile.
profiles: $(READY)
	"$(BIN)/python" -m rcl_core.pipeline profiles

# `dvc exp show` with the accuracies and the changed settings, and without a column for each dependency.
experiments: dvc-ready
	"$(BIN)/dvc" exp show --only-changed --drop '.*/' --keep '(probe|finetune)\.'

verify: dvc-ready
	"$(BIN)/python" -m rcl_core.pipeline verify quick

test: $(READY)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	CUDA_VISIBLE_DEVICES= "$(BIN)/pytest" -n 2 --dist loadfile --no-loadscope-reorder --ignore tests/test_gpu.py
	"$(BIN)/pytest" tests/test_gpu.py

lab: dvc-ready
	"$(BIN)/jupyter" lab notebooks --LabApp.news_url=None \
		--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate --LabApp.extension_manager=readonly

bench: dvc-ready
	"$(BIN)/python" -m benchmarks

# Keeps the locked versions that still fit pyproject.toml. Delete requirements.lock first to upgrade all.
lock: $(READY)
	"$(BIN)/uv" pip compile pyproject.toml --extra dev --universal --python-version $(PYTHON_VERSION) \
		--no-header --no-annotate --quiet -o requirements.lock

# A zip download is not a git repository, so DVC needs core.no_scm.
dvc-ready: $(READY)
	@test -e .git || "$(BIN)/dvc" config --local core.no_scm true

$(READY): pyproject.toml requirements.lock
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check -r requirements.lock -e ".[dev]"
	touch "$@"
