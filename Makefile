PYTHON ?= python3
BIN := .venv/bin
# Set here because the hub's HTTP client overflows if the environment gives it a wait of over 24 days.
export HF_HUB_ETAG_TIMEOUT = 300

.PHONY: demo test gpu-check short-benchmarks docs lint lint-scripts check-exports edit save outputs links export

demo: .venv/installed
	$(BIN)/surgnb demo

# Two workers with one thread each are faster than one worker with two.
test: export OMP_NUM_THREADS = 1
test: export SURGNB_CACHE = $(CURDIR)/scratch/test-cache
test: lint check-exports
	rm -rf scratch/test-cache
	$(BIN)/nbdev-test --n-workers 2
	$(BIN)/pytest -q -n 2 --dist loadgroup

gpu-check: .venv/installed-dev
	@$(BIN)/python -c "import sys; from surgnb.runtime.devices import pick_compute; sys.tracebacklimit = 0; print(pick_compute('cuda'))"
	$(BIN)/pytest -q tests/test_devices.py tests/test_graphs.py -k cuda
	$(MAKE) short-benchmarks

short-benchmarks: export SURGNB_CACHE = $(CURDIR)/scratch/short/cache
short-benchmarks: .venv/installed-dev
	rm -rf scratch/short
	$(BIN)/python benchmarks/recording_speed.py scratch/short/recordings synthetic --short
	$(BIN)/python benchmarks/phase_speed.py scratch/short/phases training live-frames --short
	$(BIN)/python benchmarks/finetune_speed.py scratch/short/finetune --short
	$(BIN)/python benchmarks/skill_epoch.py scratch/short/skill --short

# Quarto comes from the path or, failing that, from conda-forge.
ifeq ($(shell command -v quarto)$(QUARTO),)
ifneq ($(shell command -v micromamba),)
export QUARTO = micromamba run --prefix $(CURDIR)/.venv/quarto quarto
docs: .venv/quarto
endif
endif

docs: .venv/installed-dev
	$(BIN)/python tools/build_site.py

.venv/quarto: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge quarto

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --exclude surgnb --exclude '*.md' .
	$(BIN)/mypy

# The pages' scripts and styles. This needs Node.js 26.
lint-scripts:
	npx --yes @biomejs/biome@2.6.13 check

check-exports: .venv/installed-dev
	$(BIN)/python tools/notebooks.py check

# The editing cycle. NB names one or more notebooks, as in `make edit NB=5_phase/04_opera`. `edit` and `outputs` default to all.
edit save outputs: .venv/installed-dev
	$(BIN)/python tools/notebooks.py $@ $(NB)

links export: .venv/installed-dev
	$(BIN)/python tools/notebooks.py $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml settings.ini | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml settings.ini | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
