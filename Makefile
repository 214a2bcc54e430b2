# Each target sets up what it needs in .venv. `make PYTHON=python3.12 …` picks the interpreter.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 3 --dist loadfile

.PHONY: help demo check test test-3.13 lint chaos bench compiled

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9.-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile

demo: .venv/installed ## Run real tasks through a real RabbitMQ
	$(BIN)/reach demo $(ARGS)

check: lint compiled ## Lint, and run the quick tests that need no server
	REACH_TEST_NO_SERVERS=1 $(PYTEST) -q -m "not slow" $(ARGS)

test: compiled ## Run the tests
	$(PYTEST) $(ARGS)

test-3.13: compiled ## Run the contract and integration tests on RabbitMQ 3.13
	REACH_TEST_RABBITMQ=3.13 $(PYTEST) tests/contract tests/integration $(ARGS)

lint: .venv/installed-dev ## Check style, types and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: compiled ## Kill workers, brokers and stores under load, then audit every task
	$(BIN)/python -m tests.faults.chaos $(ARGS)

bench: .venv/installed-dev ## Compare speed with other task queues
	$(BIN)/python -m benchmarks.peers.run $(ARGS)

# Once, and not in each of the hundreds of processes that the tests start.
compiled: .venv/installed-dev
	@$(BIN)/python -m compileall -q reach_mq workers tests/support tests/faults

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("reach-mq needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/installed
