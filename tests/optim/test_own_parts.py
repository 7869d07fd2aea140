"""Users' own parts in `steepest`, and their own optimizers in `partition` and in a loop."""

import dataclasses
import itertools

import numpy as np
import pytest

import psd
from psd import optim
from psd.optim._stepping import has_stopped, stepper
from tests.helpers import arrays_in, assert_close, assert_identical, to_xp


def run(optimizer, params, *gradients):
    state = optimizer.init(params)
    for grads in gradients:
        params, state = optimizer.step(params, grads, state)
    return params, state


def as_own(part):
    """The same part in a subclass, which `steepest` calls through its public methods."""
    return type("Own", (type(part),), {})(**dataclasses.asdict(part))


class Total(optim.Geometry):
    """The sum of all the inputs so far."""

    def init(self, x):
        return {"total": 0 * x}

    def direction(self, x, slots, step):
        return slots["total"] + x, slots | {"total": slots["total"] + x}


class Previous:
    """Follows the gradient before this one."""

    def init(self, x):
        return {"previous": 0 * x}

    def update(self, x, slots, step):
        return slots["previous"], {"previous": x}


class RowScales:
    """Multiplies each row by the sum of its gradients' magnitudes, on both sides."""

    def init(self, x):
        return {"rows": 0 * x[:, :1]}

    def wrap(self, x, slots, step, gradient, geometry):
        rows = slots["rows"] + abs(gradient).sum(1)[:, None]
        return rows * geometry(rows * x), slots | {"rows": rows}


@pytest.mark.parametrize(
    ("geometry", "preconditioner", "rms", "out_axis"),
    [
        (optim.Euclidean(), optim.Preconditioner(0.9, 1e-3, True), None, 0),
        (optim.MaxNorm(), optim.Preconditioner(None, 0.0), None, 1),
        (optim.Spectral(3), optim.Preconditioner(0.9, 0.0, True, 0.1), 0.2, -1),
        (optim.Spectral(), optim.Preconditioner(0.9), None, 1),
        (optim.NewtonSchulz(), optim.Preconditioner(0.9), None, 0),
    ],
)
def test_the_public_methods_give_the_fused_steps(xp, rng, geometry, preconditioner, rms, out_axis):
    parts = {
        "geometry": geometry,
        "momentum": optim.Momentum(0.7, True, True),
        "preconditioner": preconditioner,
    }
    shapes = [(), (5,), (12, 20), (10, 9, 3, 11)]
    # The last ones are small, so that a normalised step fades.
    trees = [[x * rng.standard_normal(s) for s in shapes] for x in (1, 1, *[1e-5] * 8)]
    trees = to_xp(xp, [[np.asarray(x) for x in tree] for tree in trees])
    settings = {"learning_rate": 0.1, "rms": rms, "weight_decay": 0.5, "out_axis": out_axis}
    expected, _ = run(optim.steepest(**parts, **settings), *trees)
    for role, part in parts.items():
        found, _ = run(optim.steepest(**parts | {role: as_own(part)}, **settings), *trees)
        for one, other in zip(found, expected, strict=True):
            assert_close(one, other, 1e-7)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax", "jit"])
def test_three_parts_each_keep_their_own_state(rng, library):
    gradients = rng.standard_normal((4, 3, 2, 5)).astype("f")
    matrices = np.moveaxis(gradients, -1, 1).reshape(4, 5, 6)
    rows = np.cumsum(np.abs(matrices).sum(2, keepdims=True), 0)
    directions = rows[1:] * np.cumsum(rows[1:] * matrices[:-1], 0)
    optimizer = optim.steepest(
        0.5, Total(), momentum=Previous(), preconditioner=RowScales(), out_axis=-1
    )
    put, step = np.asarray, optimizer.step
    if library == "torch":
        put = pytest.importorskip("torch").tensor
    elif library != "numpy":
        jax = pytest.importorskip("jax")
        put, step = jax.numpy.asarray, jax.jit(step) if library == "jit" else step
    param = put(0 * gradients[0])
    state = optimizer.init(param)
    for gradient in gradients:
        param, state = step(param, put(gradient), state)
    assert {type(x) for x in state.slots["params"].values()} == {type(param)}
    expected = np.moveaxis(-0.5 * directions.sum(0).reshape(5, 3, 2), 0, -1)
    assert_close(np.asarray(param), expected, 1e-5)


def test_a_built_in_part_takes_the_arrays_that_a_users_part_was_given(rng):
    torch = pytest.importorskip("torch")
    optimizer = optim.steepest(
        0.1, as_own(optim.Spectral(2)), momentum=0.5, preconditioner=optim.Preconditioner(0.9)
    )
    arrays = rng.standard_normal((3, 9, 12))
    assert_identical(run(optimizer, *torch.tensor(arrays))[0].numpy(), run(optimizer, *arrays)[0])


def part(init=lambda x: {}, direction=lambda x, slots, step: (x, {})):
    return type("Own", (), {"init": staticmethod(init), "direction": staticmethod(direction)})()


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        (part(init=lambda x: [x]), "geometry.init must return a dict"),
        (part(init=lambda x: {"momentum": x}), r"\['momentum'\] need other names"),
        (part(direction=lambda x, slots, step: x), "must return an array and a dict"),
        (part(direction=lambda x, slots, step: (x.T, {})), r"geometry returned shape \(3, 2\)"),
        (part(direction=lambda x, slots, step: (x, {"typo": x})), "lacks the slot 'typo'"),
        (part(direction=lambda x, slots, step: (x / 0, {})), "'params' overflows"),
    ],
)
def test_a_parts_mistake_is_named(geometry, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(optim.steepest(0.1, geometry, momentum=0.5), np.ones((2, 3)), np.ones((2, 3)))


def test_a_part_cannot_hide_a_faulty_gradient_or_write_to_it():
    optimizer = optim.steepest(0.1, part(direction=lambda x, *_: (np.sign(x, out=x), {})))
    with pytest.raises(ValueError, match=r"grads\['params'\] must be finite"):
        run(optimizer, np.ones(2), np.array([1, np.inf]))
    run(optimizer, np.ones(2), gradient := np.array([2.0, 3.0]))
    assert gradient.tolist() == [2, 3]


def quadratic(params, batch, rng):
    return sum((x**2).sum() for x in params.values()) / 2, dict(params)


def test_a_run_with_own_parts_is_saved_and_resumed(tmp_path, rng):
    optimizer = optim.steepest(1e-4, Total(), momentum=Previous(), preconditioner=RowScales())
    call = {"params": {"w": rng.standard_normal((3, 4))}, "optimizer": optimizer}
    psd.fit(quadratic, steps=4, checkpoint=tmp_path / "run", **call)
    resumed = psd.fit(quadratic, steps=9, checkpoint=tmp_path / "run", **call)
    assert_identical(resumed.params, psd.fit(quadratic, steps=9, **call).params)
    loaded = psd.load(tmp_path / "run")
    with pytest.raises(TypeError, match="without your own Previous"):
        loaded.optimizer.step(loaded.params, loaded.params, loaded.state.optimizer)


class Halving:
    """Steps by half of the gradient, and notes the loss that it reaches."""

    def init(self, params):
        return {"reached": []}

    def step(self, params, grads, state, objective):
        moved = {name: x - grads[name] / 2 for name, x in params.items()}
        loss, grads = objective(moved)
        assert grads.keys() == params.keys()
        return moved, {"reached": [*state["reached"], float(loss)]}


def test_a_partition_takes_a_users_optimizer_through_fit_and_a_checkpoint(tmp_path):
    optimizer = optim.partition({"*": optim.partition({"a": Halving()}, optim.sgd(0.25))})
    call = {"params": {"a": np.full(1, 8.0), "b": np.full(1, 4.0)}, "optimizer": optimizer}
    psd.fit(quadratic, steps=1, checkpoint=tmp_path / "run", **call)
    result = psd.fit(quadratic, steps=2, checkpoint=tmp_path / "run", **call)
    assert_identical(result.params, {"a": np.full(1, 2.0), "b": np.full(1, 2.25)})
    assert result.state.optimizer[0][0] == {"reached": [(16 + 16) / 2, (4 + 9) / 2]}


class Clipped(type(optim.sgd())):
    def step(self, params, grads, state, **extras):
        return super().step(
            params, {k: np.clip(g, -1, 1) for k, g in grads.items()}, state, **extras
        )


def test_a_partition_calls_an_overridden_step_with_the_extras_that_it_takes():
    optimizer = optim.partition({"a": Clipped(1.0, optim.Euclidean())}, optim.newton())
    params = {"a": np.full(1, 8.0), "b": np.full(1, 4.0)}
    state = optimizer.init(params)
    with pytest.raises(TypeError, match="state"):
        optimizer.step(params, params, state[:1])
    moved, _ = optimizer.step(params, params, state, learning_rate=0.5, hessian=[[2.0]])
    assert_identical(moved, {"a": np.full(1, 7.5), "b": np.full(1, 3.0)})


def returning(function):
    methods = {"init": lambda self, params: 0, "step": lambda self, *args: function(*args)}
    return type("Own", (), methods)()


def test_a_loop_gives_a_users_step_the_users_structure_and_keeps_the_dtype():
    def step(params, grads, state):
        assert grads[1] == {"idle": None}
        return (params[0] - grads[0].astype(float), params[1]), state + 1

    tree = np.ones(2, "f"), {"idle": np.ones(1, "f")}
    leaves = dict(zip(["0", "1.idle"], arrays_in(tree), strict=True))
    moved, state, peaks = stepper(returning(step), tree, 0)(leaves, {"0": 4 * tree[0]}, 0, {})
    assert_identical(moved, leaves | {"0": np.full(2, -3, "f")})
    assert (state, peaks.read()) == (1, {"0": 3, "1.idle": 1})
    assert not has_stopped(returning(step), tree, 1, 2)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"w": np.ones(2)}, r"Own.step must return \(params, state\)"),
        (({"v": np.ones(2)}, 0), "Own.step's params lacks 'w'"),
        (({"w": np.ones((2, 2))}, 0), r"has shape \(2, 2\), not \(2,\)"),
    ],
)
def test_a_loop_names_what_is_wrong_with_a_users_result(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        psd.fit(
            quadratic, params={"w": np.ones(2)}, optimizer=returning(lambda *_: result), steps=1
        )


def test_a_failure_of_our_step_inside_a_users_is_a_divergence():
    calls = itertools.count()

    def failing(params, batch, rng):
        return 0.0, {"a": np.ones(1), "b": np.full(1, np.nan if next(calls) > 5 else 1.0)}

    params = {"a": np.ones(1), "b": np.ones(1)}
    with pytest.raises(psd.DivergenceError, match="'b'"):
        psd.fit(failing, params=params, optimizer=Clipped(0.1, optim.Euclidean()), steps=20)


@pytest.mark.parametrize(
    "slots",
    [None, {"momentum": [0.0]}, *({"momentum": np.ones(1), "skipped": x} for x in (-1, 0.5, 4))],
)
def test_a_damaged_state_is_refused(slots):
    with pytest.raises((TypeError, ValueError), match="state"):
        stepper(optim.sgd(0.1, 0.9), np.ones(1), optim.State(3, {"params": slots}))
