"""What is peculiar to JAX: transformations, pytrees and several devices."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

import psd
from psd import optim
from tests.frameworks.cases import OPERATORS, OPTIMIZERS, matrix, run, tree
from tests.helpers import arrays_in, assert_close, assert_identical


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_under_jit(jax, name):
    assert_identical(jax.jit(OPERATORS[name])(matrix()), OPERATORS[name](matrix()))


@pytest.mark.parametrize("name", ["sgd", "adam", "adamspectral"])
def test_steps_under_jit_are_traced_once(jax, name):
    optimizer, inputs, traces = OPTIMIZERS[name], [tree(seed) for seed in range(5)], []

    def step(*arguments):
        traces.append(1)
        return optimizer.step(*arguments)

    given = jax.device_put(inputs)
    params, state = run(optimizer, *given[:-1], step=jax.jit(step, donate_argnums=(0, 2)))
    assert (len(traces), state.step) == (1, 3)
    params, state = optimizer.step(params, given[-1], state)
    expected_params, expected_state = run(optimizer, *inputs)
    assert_identical(
        jax.tree.leaves((params, state.slots)),
        jax.tree.leaves((expected_params, expected_state.slots)),
    )


def test_a_whole_run_under_scan_and_vmap(jax):
    optimizer, gradients = optim.adamspectral(rank=3), matrix((3, 20, 33), 1)

    def train(rate):
        def step(carry, gradient):
            return optimizer.step(carry[0], gradient, carry[1], learning_rate=rate), None

        start = jax.numpy.asarray(matrix())
        return jax.lax.scan(step, (start, optimizer.init(start)), gradients)[0][0]

    for rate, result in zip([0.5, 0.25], jax.vmap(train)(np.array([0.5, 0.25])), strict=True):
        assert_identical(result, run(optim.adamspectral(rate, rank=3), matrix(), *gradients)[0])


def test_none_gradients_and_half_precision_under_jit(jax):
    optimizer = OPTIMIZERS["adam"]
    x, y = jax.device_put([matrix(seed=seed).astype("bfloat16") for seed in range(2)])
    params, gradients = [x, x], ([None, y], [None, y], [y, y])
    results = [run(optimizer, params, *gradients, step=s) for s in (jax.jit(optimizer.step), None)]
    assert results[0][1].slots["0"]["skipped"] == 2
    for actual, expected in zip(*(arrays_in(params) for params, _ in results), strict=True):
        assert actual.dtype == "bfloat16"
        assert actual.tolist() == expected.tolist()


def test_a_geometry_and_a_schedule_may_use_jax_under_jit(jax):
    optimizer = optim.steepest(lambda step: jax.numpy.exp2(step), lambda g: g.at[0].set(0))
    x = jax.numpy.ones(3)
    assert run(optimizer, x, x, x, step=jax.jit(optimizer.step))[0].tolist() == [1, -2, -2]


def test_newton_keeps_the_order_of_a_dict_under_jit(jax):
    @jax.jit
    def step(x, hessian):
        params = {"z": x, "a": x}
        return optim.newton().step(params, params, optim.newton().init(params), hessian=hessian)[0]

    moved = step(np.ones(1), np.diag([2.0, 4.0]))
    assert (moved["z"], moved["a"]) == (0.5, 0.75)


def test_mistakes_under_jit_are_named(jax):
    x, optimizer = jax.numpy.ones((3, 4)), optim.adam()
    with pytest.raises(ValueError, match="x must be a matrix"):
        jax.eval_shape(psd.sharp, x[0])
    with pytest.raises(ValueError, match=r"state\['params'\] lacks 'momentum'"):
        jax.eval_shape(optimizer.step, x, x, optim.rmsprop().init(x))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"grads\['params'\] must be finite"):
        jax.block_until_ready(run(optimizer, x, x * np.nan, step=jax.jit(optimizer.step)))


def test_differentiation_is_refused_with_the_way_out(jax):
    x = jax.numpy.diag(np.array([3.0, 4.0]))
    for function in psd.sharp, lambda x: run(optim.sgd(), x, x)[0]:
        with pytest.raises(TypeError, match=r"cannot differentiate.*stop_gradient"):
            jax.grad(lambda x, function=function: function(x).sum())(x)
    gradient = jax.grad(lambda x: (x * psd.sharp(jax.lax.stop_gradient(x))).sum())(x)
    assert_close(gradient, 7 * np.eye(2), 1e-6)


def test_64_bit_mode(jax):
    x = np.tri(5, 4)
    with jax.enable_x64():
        assert_identical(psd.sharp(jax.numpy.asarray(x, int)), psd.sharp(x))


class Frozen(Mapping):
    """As much of Flax's FrozenDict as matters here."""

    def __init__(self, entries):
        self._entries = dict(entries)

    def __getitem__(self, key):
        return self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)

    def __hash__(self):
        return hash(tuple(self._entries))


def test_a_frozen_dict_stays_one():
    params = Frozen({"dense": Frozen({"kernel": np.ones((2, 3))})})
    moved, _ = run(optim.sgd(1.0), params, params)
    assert type(moved) is type(moved["dense"]) is Frozen
    assert not moved["dense"]["kernel"].any()


ON_TWO_DEVICES = """
import sys, numpy as np, psd
psd.optim.sgd().step([1.0], [None], psd.optim.sgd().init([1.0]))
assert not {"jax", "torch"} & set(sys.modules)

import jax
mesh = jax.sharding.Mesh(jax.devices(), "rows")
optimizer, x = psd.optim.sgd(0.5, 0.5), np.arange(8, dtype="f").reshape(4, 2)
for place in jax.devices()[1], jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")):
    given = jax.device_put(x, place)
    moved, state = optimizer.step(given, given, optimizer.init(given))
    moved, state = optimizer.step(moved, given, state)
    assert moved.sharding == given.sharding and (moved == -x / 4).all()
assert "torch" not in sys.modules
"""


@pytest.mark.usefixtures("jax")
def test_results_keep_their_devices_and_neither_library_is_imported_for_another():
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    root = Path(psd.__file__).parents[1]
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], env=settings, cwd=root, check=True)
