# Each target first makes the environment that it needs. To use another Python:
#   make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
KERNEL := $(wildcard storage/stitcher_storage/kernel/*.[ch])

.PHONY: demo test test-long test-c test-all lint docs bench bench-quick bench-scale bench-gpu

demo: $(VENV)/.craftax
	$(RUN) examples/craftax_demo.py

# These tests sync many small files, so they do that in RAM where 2 GB are free.
# `make test-all` runs them on the disk.
IN_RAM = $(shell df -Pk /dev/shm 2>/dev/null | awk 'NR == 2 && $$4 > 2^21 {print "TMPDIR=/dev/shm"}')
test: $(VENV)/.dev
	$(IN_RAM) $(RUN) -m pytest -n 2 --dist worksteal -m "not slow and not long"

test-long: $(VENV)/.dev
	$(IN_RAM) $(RUN) -m pytest -n 2 --dist worksteal -m "long and not slow"

# The kernel's tests, on a copy that is built with warnings as errors, and with the
# address and undefined-behaviour sanitizers. It needs GCC on Linux. `MARKS=slow` fuzzes at length.
MARKS ?= not slow
CHECKED := $(VENV)/sanitized/stitcher_storage
STRICT := -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror
SANITIZE := -g -fsanitize=address,undefined -fno-sanitize-recover=all
test-c: $(VENV)/.dev
	rm -rf $(CHECKED) && mkdir -p $(CHECKED) && cp -r storage/stitcher_storage/. $(CHECKED)
	$(RUN) $(CHECKED)/kernel/library.py gcc $(STRICT) $(SANITIZE)
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH=$(dir $(CHECKED)) \
	$(RUN) -m pytest -n 2 --noconftest --capture=sys -m "$(MARKS)" tests/storage/test_kernel.py

test-all: $(VENV)/.all
	$(RUN) -m pytest -n 2 --dist worksteal

lint: $(VENV)/.dev $(VENV)/numpy-types
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	PYTHONPATH=$(VENV)/numpy-types $(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache

# mypy 2.5 does not finish on the overloads of NumPy 2.6, so it reads an older NumPy's types.
# The tests still run on the newest.
$(VENV)/numpy-types: | $(VENV)/bin/pip
	$(RUN) -m pip install --quiet --no-deps --target $@ "numpy<2.6"

# mkdocstrings formats signatures with the ruff that it finds on the PATH.
docs: $(VENV)/.dev
	PATH="$(abspath $(VENV))/bin:$$PATH" $(RUN) -m mkdocs build

bench: $(VENV)/.bench
	$(RUN) -m benchmarks

bench-quick: $(VENV)/.bench
	$(RUN) -m benchmarks --quick

bench-scale: $(VENV)/.bench
	$(RUN) -m benchmarks.scale

# On a machine with an NVIDIA GPU. Another JAX: make bench-gpu GPU_JAX='jax[cuda13]'
GPU_JAX ?= jax[cuda12]
bench-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
bench-gpu: $(VENV)/.dev
	$(RUN) -m pip install --quiet "$(GPU_JAX)"
	$(RUN) -c 'import jax; jax.devices("gpu")'
	$(RUN) -m pytest -m "not slow"
	$(RUN) -m benchmarks --only transfer rollout --out runs/benchmarks-gpu

# One stamp for each extra of pyproject.toml. Installing also compiles the kernel.
$(addprefix $(VENV)/.,craftax dev bench all): $(VENV)/.%: pyproject.toml $(KERNEL) | $(VENV)/bin/pip
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
