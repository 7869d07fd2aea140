"""`save` and `load`: what comes back, the format, and files that must be refused."""

import collections
import dataclasses
import enum
import io
import json
import os
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

import psd
from psd import models, optim
from psd.training import _encoding
from psd.training._checkpoints import _files
from tests.helpers import assert_identical, map_arrays
from tests.training.checkpoints import CALLS, X, assert_refused, assert_same_run, fit, rewrite

VERSION_1 = Path(__file__).with_name("version_1")
Pair = collections.namedtuple("Pair", "weight bias")


def bowl(params, batch, rng):
    return 1.0, params


@pytest.mark.parametrize("name", ["rbm", "mlp", "default"])
def test_a_loaded_run_is_the_saved_one_and_goes_on(path, name):
    half = fit(name, callbacks=[lambda run: True])
    psd.save(path, half)
    run = psd.load(path)
    assert_same_run(run, half)
    assert (run.optimizer, run.history) == (half.optimizer, half.history)
    assert dataclasses.astuple(run.model) == dataclasses.astuple(CALLS[name][0][0])
    rest = fit(name, steps=6, params=run.params, state=run.state, optimizer=run.optimizer)
    assert_identical((rest.params, rest.state), ((whole := fit(name)).params, whole.state))


def test_trees_keep_their_structure_and_keys(path):
    colour, w = enum.Enum("Colour", "RED").RED, np.ones((2, 3), np.float32)
    tree = {
        "../a/b\0\ud800": [w, (np.asfortranarray(2 * w), np.float64(3))],
        "kind": {"kind": w, "member": np.zeros((0, 2))},
        3: Pair(w, w[0]),
        (1, "x"): w,
        None: w,
        0.5: {},
        colour: w,
    }
    run = psd.fit(bowl, params=tree, optimizer=optim.sgd(0.1, 0.5), steps=2, checkpoint=path)
    loaded = psd.load(path)
    shapes, expected = (repr(map_arrays(np.shape, x.params)) for x in (loaded, run))
    assert shapes == expected.replace(repr(colour), "'Colour.RED'")
    assert_same_run(loaded, run)
    longer = psd.fit(bowl, params=tree, optimizer=run.optimizer, steps=4, checkpoint=path)
    assert type(longer.params[3]) is Pair
    assert list(longer.params) == list(tree)


def test_a_users_code_is_not_loaded_and_says_so(path, tmp_path):
    psd.save(path, half := fit("function", steps=5))
    psd.save(tmp_path / "copy", psd.load(path))
    run = psd.load(tmp_path / "copy")
    rest = {"steps": 5, "params": run.params, "state": run.state}
    with pytest.raises(TypeError, match="without your own <lambda>"):
        fit("function", **rest, optimizer=run.optimizer)
    assert_identical(
        fit("function", **rest, optimizer=half.optimizer).params, fit("function").params
    )
    assert_same_run(fit("function", checkpoint=tmp_path / "copy"), fit("function"))


def test_a_run_of_a_local_function_still_pickles():
    run = psd.fit(lambda w, *_: (0.0, w), params=np.ones(2), steps=1)
    assert_same_run(pickle.loads(pickle.dumps(run)), run)


def test_save_replaces_only_the_same_model_and_optimizer(path):
    psd.save(path, half := fit("default"))
    psd.save(path, fit("default", params=half.params, state=half.state))
    assert psd.load(path).state.step == 20
    assert_refused(path, lambda: psd.save(path, fit("rbm")), "different optimizer")
    assert_refused(path, lambda: psd.save(path, fit("mlp")), "different model")


def test_save_refuses_what_would_not_load(path):
    run = fit("rbm")
    for bad, message in [
        (run.params, "must be a Run"),
        (dataclasses.replace(run, optimizer=optim.sgd()), "state"),
        (dataclasses.replace(run, history={"note": ["text"]}), r"history\['note'\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            psd.save(path, bad)
    assert not list(path.parent.iterdir())


def test_a_failed_write_leaves_the_old_file_and_no_drafts(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    psd.save(path, run := fit("rbm", steps=2))
    _files._companion(path, ".part").write_bytes(b"left by a killed process")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"cannot write .*run.npz: No space"):
        psd.save(path, fit("rbm"))
    assert_same_run(psd.load(path), run)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_a_link_stays_a_link_and_a_private_file_private(path, tmp_path):
    psd.save(path, fit("rbm", steps=2))
    path.chmod(0o600)
    (link := tmp_path / "latest").symlink_to(path)
    psd.save(link, fit("rbm"))
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert psd.load(path).state.step == 10


def _replace_member(path, content):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, member in (members | {"0.npy": content}).items():
            archive.writestr(name, member)


def _header(descr, shape):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue()


def _promise_gigabytes(path):
    content = bytearray(path.read_bytes())
    struct.pack_into("<II", content, content.rindex(b"PK\1\2") + 20, 4 * 10**9, 4 * 10**9)
    path.write_bytes(content)


def _flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(psd.load(path).params["weight"].tobytes())] ^= 1
    path.write_bytes(content)


def _edited(edit, **options):
    return lambda path: rewrite(path, edit, **options)


BAD_FILES = {
    "empty": (lambda p: p.write_bytes(b""), "truncated: it is empty"),
    "cut": (lambda p: p.write_bytes(p.read_bytes()[:-30]), "truncated"),
    "text": (lambda p: p.write_text("my notes"), "not a psd checkpoint"),
    "pickle": (lambda p: p.write_bytes(pickle.dumps([1])), "not a psd checkpoint"),
    "arrays": (lambda p: np.savez_compressed(p, x=X), "not a psd checkpoint"),
    "bit": (_flip_a_weight, "damaged: Bad CRC"),
    "bomb": (
        _edited(lambda m, a: a.update({"0": np.zeros(10**6)}), save=np.savez_compressed),
        "is compressed",
    ),
    "directory": (_promise_gigabytes, "entries promise 4,000"),
    "header": (lambda p: _replace_member(p, _header("<f4", (10**7, 10**7))), "is damaged"),
    "objects": (
        lambda p: _replace_member(p, _header("|O", (1,)) + bytes(8)),
        "damaged: Object arrays",
    ),
    "newer": (_edited(lambda m, a: m.update(version=3)), "newer release.*format version 3"),
    "kind": (_edited(lambda m, a: m["optimizer"].update(kind="os.system")), "newer.*os.system"),
    "field": (_edited(lambda m, a: m["optimizer"].update(novelty=1)), "newer.*novelty"),
    "missing": (_edited(lambda m, a: a.pop("1")), "damaged: it lacks '1'"),
    "reused": (_edited(lambda m, a: m["loop"]["losses"].update(member="0")), "damaged"),
    "shape": (_edited(lambda m, a: a.update({"0": X})), "damaged.*shape"),
    "rate": (_edited(lambda m, a: m["optimizer"].update(learning_rate="a")), "damaged: learning"),
}


@pytest.mark.parametrize(("spoil", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_and_never_overwritten(path, spoil, message):
    run = fit("rbm", steps=2, checkpoint=path)
    spoil(path)
    assert_refused(path, lambda: psd.load(path), message)
    assert_refused(path, lambda: psd.save(path, run), message)
    assert_refused(path, lambda: fit("rbm", checkpoint=path), message)


def test_slots_are_checked_even_where_the_optimizer_cannot_be(path):
    fit("function", checkpoint=path)
    rewrite(path, lambda m, a: m["optimizer_state"]["slots"]["values"][0].update(keys=["x"]))
    assert_refused(path, lambda: fit("function", checkpoint=path), "lacks 'momentum'")


def test_spoiled_bytes_give_the_same_run_or_a_message(path, rng):
    run, refusals = fit("rbm", steps=2, checkpoint=path), 0
    content = np.frombuffer(path.read_bytes(), np.uint8)
    for trial in range(int(os.environ.get("PSD_FUZZ_TRIALS", 300))):
        spoiled = content[: rng.integers(len(content))].copy() if trial % 5 == 0 else content.copy()
        if len(spoiled):
            # The archive's directory, at its end, has no checksum.
            spoiled[-rng.integers(min(len(spoiled), 800) if trial % 2 else len(spoiled))] ^= (
                rng.integers(1, 256, dtype=np.uint8)
            )
        path.write_bytes(spoiled)
        try:
            assert_same_run(psd.load(path), run)
        except psd.CheckpointError:
            refusals += 1
    assert refusals > trial / 2


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


@pytest.mark.parametrize("name", ["rbm", "function"])
def test_a_spoiled_manifest_gives_a_run_or_a_message(path, rng, name, monkeypatch):
    def spoil(manifest, arrays):
        places = list(_places(manifest))
        node, key = places[rng.integers(len(places))]
        values = [None, -1, 10**30, 0.5, "x", True, [], [[]], {}, {"kind": "tuple"}]
        node[key] = values[rng.integers(len(values))]

    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    fit(name, steps=3, checkpoint=path)
    content, outcomes = path.read_bytes(), set()
    for _ in range(int(os.environ.get("PSD_FUZZ_TRIALS", 100))):
        path.write_bytes(content)
        rewrite(path, spoil)
        try:
            outcomes.add(fit(name, steps=4, checkpoint=path).state.step)
        except psd.CheckpointError:
            outcomes.add("refused")
    assert outcomes == {4, "refused"}


LAYERS = [
    models.Conv(2, (3, 2), stride=(1, 2)),
    models.MaxPool(2, padding="same"),
    models.ReLU(),
    models.AveragePool(1),
    models.Tanh(),
    models.Dropout(0.25),
    models.Dense(3),
    models.Logistic(),
]
EVERY_KIND = [
    models.RBM(4, 3, 2, False, "spin", n_chains=5),
    models.Network((4, 4, 1), LAYERS, "logistic", penalty=0.5),
    optim.partition(
        {
            "a*": optim.muon(optim.CosineDecay(0.1, 9, 0.5, 2, 0.01)),
            "b": optim.newton(optim.ExponentialDecay(0.5, 3), 0.25, "absolute"),
            "c": optim.preconditioned({"c": optim.InverseTimeDecay(0.5, 4)}),
            "d": optim.steepest(0.1, optim.MaxNorm(), rms=0.5, weight_decay=0.25),
        },
        default=optim.adamspectral(optim.LinearDecay(0.1, 7), rank=2),
    ),
]


def _descendants(cls):
    return {x for child in cls.__subclasses__() for x in (child, *_descendants(child))}


def test_every_part_of_the_library_has_a_kind():
    """Without one, it would be saved as if it were a user's code."""
    bases = models.Model, models.Layer, optim.Optimizer, optim.Geometry
    parts = {x for base in bases for x in _descendants(base)}
    parts |= {x for x in vars(optim).values() if dataclasses.is_dataclass(x)}
    ours = {x for x in parts if x.__module__.startswith(("psd.models", "psd.optim"))}
    unstored = {x.__name__ for x in ours - set(_encoding.KINDS.values()) if x.__name__[0] != "_"}
    assert unstored == {"MLP", "CNN", "ResNet", "FromFunction", "BaseRBM", "Fusing", "Activation"}


def test_every_kind_of_version_1_keeps_its_meaning():
    committed = json.loads((VERSION_1 / "kinds.json").read_text())
    for description in committed, _encoding.encode(EVERY_KIND):
        assert repr(_encoding.decode(description)) == repr(EVERY_KIND)


def test_a_preconditioner_is_stored_and_compared(path):
    def train(diagonal):
        optimizer = optim.preconditioned(0.5, np.array(diagonal))
        return psd.fit(bowl, params=np.ones(2), optimizer=optimizer, steps=1, checkpoint=path)

    train([1.0, 0.5])
    assert_identical(psd.load(path).optimizer.preconditioner, np.array([1.0, 0.5]))
    assert_refused(path, lambda: train([1.0, 0.25]), "preconditioner has other values")


def test_a_loaded_run_with_named_tuples_pickles(path):
    run = psd.fit(bowl, params=Pair(np.ones((2, 3)), np.ones(2)), steps=2, checkpoint=path)
    again = pickle.loads(pickle.dumps(psd.load(path)))
    assert again.params._fields == Pair._fields
    assert_same_run(again, run)


def test_an_optimizers_state_does_not_pass_for_a_runs(path):
    optimizer, w = optim.adam(), np.ones(2)
    with pytest.raises(TypeError, match="must be a RunState, not a State"):
        psd.save(path, psd.Run(w, optimizer.init(w), optimizer, {}))
