PYTHON ?= python3
# The extra that `make test` installs. "ci" adds PyTorch, JAX and the benchmarks, which are large.
TESTED ?= test
TOOLS = .venv-$(TESTED)/bin
# Afresh each time, since Sphinx warns only about the pages that it reads.
BUILD_MANUAL = sphinx-build --quiet --fresh-env --fail-on-warning docs build/manual
# Only NumPy's cases reach the CPU kernels.
ON_NUMPY = -k "not cupy and not array_api_strict"
THREADED_TESTS = tests/kernels tests/linalg/test_lapack.py tests/training/test_resume.py README.md \
	--ignore=tests/kernels/test_failing_safe.py
BOUNDS_TESTS = tests/kernels/test_bounds.py $(addprefix tests/properties/test_, \
	images.py operators.py passes.py products.py)

.PHONY: demo test test-lowest check-kernels docs bench gpu-check clean
.PRECIOUS: .venv-%/installed

demo: .venv-demo/installed
	.venv-demo/bin/python -m psd

test: .venv-$(TESTED)/installed
	$(TOOLS)/ruff check .
	$(TOOLS)/ruff format --check .
	$(TOOLS)/mypy
	$(TOOLS)/lint-imports
	$(TOOLS)/$(BUILD_MANUAL)
	OMP_NUM_THREADS=1 $(TOOLS)/pytest --numprocesses=2 --dist=worksteal
	OMP_NUM_THREADS=2 $(TOOLS)/pytest $(ON_NUMPY) $(THREADED_TESTS)
	OMP_NUM_THREADS=1 NUMBA_BOUNDSCHECK=1 PSD_EXAMPLES=5 $(TOOLS)/pytest $(BOUNDS_TESTS)
ifeq ($(TESTED),ci)
	$(TOOLS)/asv check --environment existing
	$(TOOLS)/python -m asv_benchmarks --quick
endif

test-lowest: .venv-lowest/installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest --numprocesses=2 --dist=worksteal

# Every load and store is checked. With NUMBA_CPU_NAME=generic it runs the narrowest vectors.
check-kernels: .venv-test/installed
	NUMBA_BOUNDSCHECK=1 PSD_EXAMPLES=100 \
		.venv-test/bin/pytest tests/kernels tests/properties tests/linalg/test_stacks.py

docs: .venv-docs/installed
	.venv-docs/bin/$(BUILD_MANUAL)
	@echo "The manual is at build/manual/index.html"

bench: .venv-bench/installed
	.venv-bench/bin/python -m asv_benchmarks

# In the given Python, which must hold the CuPy and PyTorch that suit the machine's driver.
gpu-check:
	$(PYTHON) tests/cuda/check.py

# One environment for each extra of setup.cfg.
.venv-%/installed: setup.cfg
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@

# The test extra, with each `name>=version` of setup.cfg held at that version.
# Matplotlib 3.9 uses names that pyparsing 3.3 warns about, and a warning fails a test.
.venv-lowest/installed: setup.cfg
	$(PYTHON) -m venv .venv-lowest
	sed -n 's/^ *\([a-z0-9-]*\)>=\([0-9.]*\)$$/\1==\2/p' setup.cfg > .venv-lowest/pins.txt
	echo 'pyparsing<3.3' >> .venv-lowest/pins.txt
	.venv-lowest/bin/python -m pip install --quiet -c .venv-lowest/pins.txt --editable ".[test]"
	touch $@

clean:
	rm -rf .venv-* .asv build docs/api *.egg-info
