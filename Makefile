PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal

.PHONY: setup demo test test-all lint examples figures results

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/circuitmatch analyze examples/unique_copy.pt examples/unique_copy.crasp --out out/demo

test: $(READY)
	$(PYTEST) -m "not slow and not download"

test-all: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

examples: $(READY)
	$(BIN)/circuitmatch train unique_copy --steps 6000 --eval-every 1000 --out examples/unique_copy.pt
	$(BIN)/circuitmatch train bin_majority --out examples/bin_majority.pt
	$(BIN)/circuitmatch train aastar --steps 4000 --eval-every 4000 --out examples/aastar.pt
	$(BIN)/circuitmatch train d2 --max-length 20 --steps 600 --lr 0.01 --batch-size 32 --seed 1 --out examples/d2.pt
	$(BIN)/python examples/brackets/net.py

figures: $(READY)
	$(BIN)/python -m analyses.figures

# Resumable: each part keeps its unfinished work under out/.
results: $(READY)
	$(BIN)/python -m analyses.study
	$(BIN)/python -m analyses.inference
	$(BIN)/python -m analyses.tutorial
	$(BIN)/python -m analyses.tracking
	$(BIN)/python -m analyses.planted --methods baselines --half calibration
	$(BIN)/python -m analyses.planted --half report --coverage
	$(BIN)/python -m analyses.trained --methods baselines --half calibration
	$(BIN)/python -m analyses.trained --half report --coverage
	$(BIN)/python -m analyses.ordinary --methods baselines --half calibration
	$(BIN)/python -m analyses.ordinary --half report
	$(BIN)/python -m analyses.guidance
	$(BIN)/python -m analyses.languages programs
	$(BIN)/python -m analyses.languages models
	$(BIN)/python -m analyses.faults --half report
	$(BIN)/python -m analyses.mending report
	$(BIN)/python -m analyses.mending study
	$(BIN)/python -m analyses.discovery compiled
	$(BIN)/python -m analyses.discovery trained
	$(BIN)/python -m analyses.discovery ordinary --programs 48
