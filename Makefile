PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -p tests.postgres.skips
SEEDS ?= 20000
KILLS ?= 500

.PHONY: test test-all demo lint docs bench bench-full bench-check soak wheel clean

test: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

# Ray is a large download, so `make test` skips its tests until this has installed it.
test-all: $(VENV)/.has-test $(VENV)/.has-ray
	$(PYTEST) $(ARGS)

demo: $(VENV)/.has-package
	$(BIN)/aion demo $(FOLDER)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-dev
	$(BIN)/python -m sphinx -q -W -b html docs docs/_build

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks --quick $(ARGS)

bench-full: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Every workload once, at a size that checks results and says nothing of speed.
bench-check: $(VENV)/.has-package
	$(BIN)/python -m benchmarks --sides aion asyncio pykka --scale 0.002 --repeats 1 \
		--output build/bench-check $(ARGS)

soak: $(VENV)/.has-test
	$(BIN)/python -m tests.simulation --seeds $(SEEDS)
	$(BIN)/python -m tests.faults.kills --kills $(KILLS)

wheel: $(VENV)/.has-dev
	rm -rf build dist
	$(BIN)/python -m build --quiet

clean:
	rm -rf $(VENV) build dist docs/_build *.egg-info

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-package: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e .
	touch $@

$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[$*]'
	touch $@
