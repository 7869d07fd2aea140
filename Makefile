PYTHON ?= python3

.PHONY: demo test bench gpu-check clean
.PRECIOUS: .venv-%/installed

demo: .venv-demo/installed
	.venv-demo/bin/python -m psd

test: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	.venv-test/bin/pytest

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

clean:
	rm -rf .venv-* .asv build *.egg-info
