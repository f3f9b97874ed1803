# Each target sets up what it needs. Only Python 3.11+ and make are required.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Many tests mostly wait. Database servers, though, need their share of the cores.
TEST_WORKERS ?= $(if $(DEADPOOL_TEST_POSTGRES)$(DEADPOOL_TEST_MYSQL),3,5)
# Only the modules that are used get compiled, once, on first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint soak bench

demo: $(VENV)/core.installed
	$(BIN)/python examples/quickstart.py

test: $(VENV)/dev.installed $(if $(DEADPOOL_TEST_MYSQL),$(VENV)/mysqlclient.installed)
	$(BIN)/python -m pytest -q -n $(TEST_WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/dev.installed
	$(BIN)/python -m tests.faults.soak postgres --rows 1000000 --faults 1000
	$(BIN)/python -m tests.faults.soak mysql --rows 10000 --faults 40
	$(BIN)/python -m tests.faults.soak sqlite --rows 10000 --faults 24
	$(BIN)/python -m tests.faults.galera
	DEADPOOL_TEST_EXAMPLES=300 DEADPOOL_TEST_STREAM_ROWS=20000 $(BIN)/python -m tests.faults.servers \
		$(BIN)/python -m pytest -q -n 2 --dist worksteal --timeout 0 \
		-k "in_any_order_of_steps or each_stream_in_order or each_instant_of_each_row"

bench: .venv-bench/bench.installed
	.venv-bench/bin/python -m tests.benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

# The pip that comes with Python 3.11 takes twice as long over these packages.
$(VENV)/dev.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile "pip>=26"
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@

# This driver has no Linux wheel: it needs a C compiler, pkg-config and MariaDB's headers. Only tests on MySQL use it.
$(VENV)/mysqlclient.installed: $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet --no-compile "mysqlclient>=2.2.4"
	touch $@

.venv-bench/bench.installed: pyproject.toml tests/benchmarks/peers.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable ".[postgres,mysql,testing,web]" -r tests/benchmarks/peers.txt
	touch $@
