import pytest

from psd._cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """From flags to the exit status, the output and the errors, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(flags):
        return main(flags.split()), *capsys.readouterr()

    return run
