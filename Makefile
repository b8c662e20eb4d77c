PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench gpu

demo: .venv/dev
	$(BIN)/python examples/listops.py

test: .venv/dev
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: .venv/benchmarks
	$(BIN)/python benchmarks/tables.py $(SST)

# In the environment at hand, whose torch suits its GPU's driver.
gpu:
	@PYTHONPATH=src:$$PYTHONPATH $(PYTHON) benchmarks/gpu.py $(if $(SST),--data $(SST))

# One marker file per extra in pyproject.toml. Development pins torch; the package does not.
.venv/dev .venv/benchmarks: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[$(@F)]"
	touch $@
