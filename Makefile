PYTHON ?= python3
RUN ?= checkpoints/quickstart
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: run test lint test-quick test-slow install

run:
	$(BIN)/python train.py --config configs/quickstart.yaml --run_dir $(RUN)
	$(BIN)/python eval.py $(RUN) shuffled:$(RUN) configs/zero_shot.yaml configs/prior.yaml \
		--data.name easy_vqa --limit 500 --out results/quickstart

run test lint test-quick test-slow install: $(INSTALLED)

test:
	$(MAKE) --no-print-directory --jobs 2 lint test-quick

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-quick:
	$(PYTEST) -m 'not (slow or real_weights)'

test-slow:
	$(PYTEST) -m 'slow or real_weights'

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "fusevqa needs Python 3.15 or later: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
