# Each target sets up what it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PARTS := workers models features
SOURCE := $(wildcard $(addsuffix /*.py,$(PARTS)))

.PHONY: install demo test chaos lint bench docs clean

install: .venv/compiled

demo: install
	$(BIN)/slatewise demo

# The kernels are compiled once, before the test processes could each do so.
test: install
	$(BIN)/python -c 'import slatewise; slatewise.replay([dict(type="watch", user_id=1, item_id=1, timestamp=0)])'
	$(BIN)/pytest -q -n 3 --dist worksteal

chaos: install
	SLATEWISE_TEST_CHAOS=full $(BIN)/pytest -q -rP tests/test_chaos.py

# mypy cannot follow the mapping of top-level folders to subpackages, so it checks a copy laid out as installed.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed && cp -r slatewise build/typed && cp -r $(PARTS) build/typed/slatewise
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache slatewise

bench: .venv-bench/installed .venv/compiled
	.venv-bench/bin/python -m benchmarks $(PART)

docs: install
	$(BIN)/python -m tests.settings_page > docs/settings.md

clean:
	rm -rf .venv .venv-bench build *.egg-info slatewise-demo

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# numba notices a change to a kernel's own file, but not to one that it calls.
.venv/compiled: .venv/installed $(SOURCE)
	rm -f $(addsuffix /__pycache__/*.nb[ci],$(PARTS))
	touch $@

# Quix Streams needs older releases of some libraries than constraints.txt has.
.venv-bench/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet $$(grep -iE '^(torch|numpy|numba)==' constraints.txt) -e '.[bench]'
	touch $@
