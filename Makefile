PYTHON ?= python3
MODEL ?= hf.co/HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin

.PHONY: install install-dev wheel serve test test-gpu test-wheel test-cluster test-fuzz test-frontends test-agents bench

install:
	@$(PYTHON) scripts/install.py

install-dev:
	@$(PYTHON) scripts/install.py dev

wheel:
	@$(PYTHON) -m scripts.portable_wheel $(GPUS)

serve: install
	@exec $(BIN)/puna serve --pull $(MODEL)

test: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-gpu: install-dev
	$(BIN)/pytest tests/gpu

test-wheel: install-dev
	$(BIN)/pytest tests/wheel

test-cluster:
	@$(PYTHON) scripts/install.py dev cluster
	scripts/loopback-only $(BIN)/pytest tests/cluster/live

# With only loopback, so that no generated name can reach a host.
test-fuzz:
	@$(PYTHON) scripts/install.py dev fuzz
	scripts/loopback-only $(BIN)/pytest -s tests/fuzz/campaigns.py

test-frontends: install-dev
	tests/frontends/run.sh $(BIN)/python

test-agents: install-dev
	tests/agents/run.sh $(BIN)/python

bench: install-dev
	$(BIN)/python -m bench $(BENCH_ARGS)
