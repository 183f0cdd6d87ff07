SOURCES := runtime:data:training:engines:export:benchmarks

.PHONY: demo test lint gpu-check

demo: .venv/.base
	.venv/bin/hazehawk demo

# The workers share the cores, so PyTorch's own threads would only spin. Files run in order of name,
# which starts the slow engine tests early.
test: .venv/.dev
	tests/install-tools
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n 3 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# Installs nothing, so it runs offline, with whichever Python has a GPU backend.
gpu-check:
	PYTHONPATH=$(SOURCES):$$PYTHONPATH $(or $(PYTHON),python3) -m hazehawk_bench.gpu_check $(ARGS)

# ONNX Runtime and TensorRT have no build for a Python newer than .python-version's.
.venv/bin/python:
	$(or $(PYTHON),$(shell command -v python$$(cat .python-version)),python3) -m venv .venv

.venv/.base: pyproject.toml | .venv/bin/python
	.venv/bin/pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml .ci/constraints.txt | .venv/bin/python
	.venv/bin/pip install -q -e '.[dev]' -c .ci/constraints.txt
	touch $@
