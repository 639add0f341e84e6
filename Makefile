PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/.ready
SEED ?= 0
BENCH := $(BIN)/python -m benchmarks

.PHONY: demo test fuzz lint bench

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=2 --dist=loadfile

fuzz: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz --programs 3000 --jobs 2 --seed $(SEED) --reach
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz --programs 1000 --jobs 2 --seed $(SEED) --padded

# passes/ becomes autopar.passes only once installed, so types and imports are checked on an installed copy.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build && $(BIN)/pip install --quiet --no-deps --target build/installed .
	cd build/installed && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p autopar
	cd build/installed && $(BIN)/lint-imports --no-cache --config ../../pyproject.toml

bench: $(READY)
	$(BIN)/pip install --quiet --editable ".[dev,bench]"
	$(BENCH).steps
	$(BENCH).steps --onednn
	$(BENCH).steps --backend inductor
	$(BENCH).steps 192,3,1024 640,2,256 64,10,128
	$(BENCH).schedules
	$(BENCH).gathers
	$(BENCH).head
	$(BENCH).attention_masks
	$(BENCH).padding
	$(BENCH).context 512 4096
	$(BENCH).experts
	$(BENCH).generation
	$(BENCH).generation --models smollm2 --batches 1 --tokens 32
	$(BENCH).memory
	$(BENCH).compile_time
	$(BENCH).interfaces
	$(BENCH).loading
	$(BENCH).trainer
	$(BENCH).prediction
	$(BENCH).gpu_prediction
	$(BENCH).plans
	$(BENCH).runners_up
	$(BENCH).survey
	$(BIN)/python -m tests.rules.test_opinfo
