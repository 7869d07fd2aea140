import configparser
import shlex
import sys

import pytest

from psd import _extras


def test_the_requirements_are_those_of_the_extras(pytestconfig):
    (setup := configparser.ConfigParser()).read(pytestconfig.rootpath / "setup.cfg")
    lines = "".join(setup["options.extras_require"][name] for name in ("bio", "demo", "mpi"))
    declared = {line.partition(";")[0] for line in lines.splitlines() if line}
    assert declared == {*_extras.REQUIREMENTS.values(), *_extras.COMPANIONS.values()}


@pytest.fixture
def python(monkeypatch):
    """An interpreter in a folder with a space, that has pip."""
    monkeypatch.setattr(sys, "executable", "/my envs/python")
    monkeypatch.setattr(_extras.importlib.util, "find_spec", lambda name: name == "pip")
    return sys.executable


@pytest.mark.parametrize(
    ("module", "requirements"),
    [("sklearn.datasets", ["scikit-learn>=1.7"]), ("mpi4py", ["mpi4py>=4.1", "mpich>=4.3"])],
)
def test_a_missing_extra_gives_a_command_for_this_python(monkeypatch, python, module, requirements):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=r"^this needs") as error:
        _extras.import_extra(module, "this")
    words = shlex.split(str(error.value).partition("Run: ")[2])
    assert words == [python, "-m", "pip", "install", *requirements]


@pytest.mark.parametrize(
    ("uv", "command"),
    [
        ("/bin/uv", "uv pip install --python '{0}' 'a>=1'"),
        (None, "'{0}' -m ensurepip && '{0}' -m pip install 'a>=1'"),
    ],
)
def test_an_environment_without_pip(monkeypatch, python, uv, command):
    monkeypatch.setattr(_extras.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(_extras.shutil, "which", lambda name: uv)
    assert _extras.install_command("a>=1") == command.format(python)


def test_windows_gets_double_quotes(monkeypatch, python):
    monkeypatch.setattr(sys, "platform", "win32")
    assert _extras.install_command("a>=1") == f'"{python}" -m pip install "a>=1"'
