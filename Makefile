# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= auto
# Further requirements, such as torch==2.14.1.
PINS ?=
TESTS ?= tests benchmarks/tests

.PHONY: demo test test-long test-operators test-fuzz test-versions lint

demo: $(VENV)/has-cb
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 8 --dist worksteal $(TESTS)

test-long: $(VENV)/has-test-long
	$(BIN)/python -m pytest -q -m long $(TESTS)

test-operators: $(VENV)/has-test
	$(BIN)/python -m tests.opinfo

test-fuzz: $(VENV)/has-test
	$(BIN)/python -m tests.fuzz --count 10000 --device cpu
	$(BIN)/python -m tests.fuzz --count 1000 --device cuda
	$(BIN)/python -m tests.fuzz --count 2000 --chains

# Each release of torch brings its own Triton: 3.6, 3.8 and 3.9.
test-versions: test-torch-2.11 test-torch-2.14 test-torch-2.15

test-torch-%: $(VENV)/has-uv
	$(BIN)/uv venv -q --allow-existing --seed --python $(BIN)/python $(VENV)-$*
	$(BIN)/uv pip install -q --python $(VENV)-$* -e '.[test]' 'torch==$*.*'
	$(MAKE) test VENV=$(VENV)-$* -o $(VENV)-$*/has-test

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check -q .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-cb: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/has-uv: | $(BIN)/python
	$(BIN)/python -m pip install -q uv
	touch $@

$(VENV)/has-test $(VENV)/has-test-long $(VENV)/has-lint: $(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]' $(PINS)
	touch $@
