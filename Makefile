# Every target sets up what it needs: a .venv in the checkout, with the tested versions.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt

.PHONY: demo test lint format wheel benchmark results clean

demo: .venv/.core
	$(BIN)/python examples/quick_start.py

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

wheel: .venv/.dev
	bash .ci/check-install

benchmark: .venv/.dev
	$(BIN)/python tests/benchmarks/speed.py
	$(BIN)/python tests/benchmarks/envs.py
	$(BIN)/python tests/benchmarks/lander.py speed
	$(BIN)/python tests/benchmarks/features.py

results: .venv/.dev
	$(BIN)/python tests/benchmarks/results.py

clean:
	rm -rf .venv build dist .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml .ci/constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml .ci/constraints.txt | $(BIN)/python
	@command -v swig >/dev/null || { echo "Building Box2D needs swig: apt install swig g++, or brew install swig"; exit 1; }
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/.core
