PYTHON ?= python3
BIN := .venv/bin
# With threads of their own, NumPy and torch would spin against the other process.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
NATIVE := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)
CPP := $(filter-out CMakeLists.txt,$(NATIVE)) $(wildcard tests/native/*.cpp)

export HF_HUB_DISABLE_TELEMETRY := 1
# The tests start hundreds of processes, which would each compile all that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-full lint format clean

run: .venv/.built
	$(BIN)/chairlift generate $(ARGS) </dev/null

test: .venv/.test .venv/.built
	$(PYTEST) $(ARGS)

test-full: .venv/.test .venv/.built
	$(PYTEST) -m slow $(ARGS)

lint: .venv/.test .venv/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/.test
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf .venv build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.built: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[images,plot,tables]'
	touch $@

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[test,lint]'
	touch $@ .venv/.built
