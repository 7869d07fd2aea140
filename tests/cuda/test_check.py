"""gpu-check must not pass where it has checked nothing."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.cuda import check, no_skips


def test_missing_packages_are_named(monkeypatch, capsys):
    monkeypatch.setattr(check, "NEEDS", {"numpy": "numpy", "not_installed": "not-installed"})
    assert check.main() == 2
    assert capsys.readouterr().err.endswith("lacks not-installed\n")


@pytest.mark.parametrize("failing", [None, "pytest", "asv_benchmarks.gpu"])
@pytest.mark.parametrize("hangs", [False, True])
def test_any_failure_reaches_the_table_and_the_status(monkeypatch, capsys, failing, hangs):
    def run(command, timeout, **options):
        assert command[0] == sys.executable
        if failing in command and hangs:
            raise subprocess.TimeoutExpired(command, timeout)
        return SimpleNamespace(returncode=int(failing in command))

    monkeypatch.setattr(check, "what_is_missing", lambda: None)
    monkeypatch.setattr(subprocess, "run", run)
    assert check.main() == capsys.readouterr().out.count("FAILED") == bool(failing)


@pytest.mark.parametrize(("fixture", "outcome"), [("xp", "failed"), ("emulated", "skipped")])
def test_a_skip_becomes_a_failure(fixture, outcome):
    report = SimpleNamespace(skipped=True, outcome="skipped", longrepr=("file", 1, "why"))
    hook = no_skips.pytest_runtest_makereport(SimpleNamespace(fixturenames=[fixture]))
    next(hook)
    with pytest.raises(StopIteration):
        hook.send(report)
    assert report.outcome == outcome
