PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
JOBS ?= auto
# A file's tests stay on one worker, so that its fixtures are set up once.
PYTEST = $(BIN)/python -m pytest -p tests.postgres.skips \
	-n $(JOBS) --dist loadfile --no-loadscope-reorder
# Temporary folders go in memory where 2 GB is free there, so that no commit waits for a disk.
IN_MEMORY = $(shell df -Pk /dev/shm 2>/dev/null | awk 'NR == 2 && $$4 > 2e6 {print "TMPDIR=/dev/shm"}')
SEEDS ?= 20000
KILLS ?= 500
IMAGES ?= 10000
PARTITIONS ?= 60

.PHONY: test test-all demo lint docs bench bench-full bench-check soak wheel clean

test: $(VENV)/.has-test
	$(IN_MEMORY) $(PYTEST) -m 'not slow' $(ARGS)

# Ray and the agent frameworks are large downloads, so `make test` does without them.
test-all: $(VENV)/.has-test $(VENV)/.has-ray $(VENV)/.has-agents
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
	$(IN_MEMORY) $(BIN)/python -m tests.power --images $(IMAGES)
	$(BIN)/python -m tests.partitions --rounds $(PARTITIONS)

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
