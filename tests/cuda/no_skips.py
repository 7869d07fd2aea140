"""A pytest plugin for a machine with a GPU, where a skipped test is a test that failed to run."""

import pytest

from tests.conftest import why_no_gpu


def pytest_sessionstart():
    # Otherwise the stand-in would pass for a GPU.
    if reason := why_no_gpu():
        raise pytest.UsageError(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # These fixtures ask for what no GPU gives: the stand-in, real data, and NVRTC outside CuPy.
    is_excused = {"emulated", "data_dir", "nvrtc"} & set(getattr(item, "fixturenames", ()))
    if report.skipped and not is_excused and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report
