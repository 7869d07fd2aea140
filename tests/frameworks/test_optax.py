"""Optax's transformations, and JAX's own pytrees."""

import dataclasses

import numpy as np
import pytest

import psd
from psd import optim
from tests.frameworks.cases import matrix
from tests.helpers import assert_close

jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
from psd.optax import transformation  # noqa: E402


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Linear:
    weight: object
    bias: object = None
    label: str = dataclasses.field(default="static", metadata={"static": True})

    def __call__(self, x):
        return x @ self.weight


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, *parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


def tree(seed):
    arrays = [jax.numpy.asarray(matrix(shape, seed)) for shape in [(12, 9), (9, 7), (7,)]]
    return {"z": Linear(arrays[0]), "a": Pair(Linear(*arrays[1:]), None)}


def assert_same(actual, expected, tolerance=1e-5):
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(one, other, tolerance)


def by_optax(tx, steps=4):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    grads = jax.tree.map(lambda *x: jax.numpy.stack(x), *map(tree, range(1, steps + 1)))
    return jax.lax.scan(step, (tree(0), tx.init(tree(0))), grads)[0][0]


@pytest.mark.parametrize("wrap", [lambda step: step, jax.jit])
def test_a_step_takes_any_pytree(wrap):
    optimizer, lists = optim.adamspectral(0.1, rank=2), [jax.tree.leaves(tree(i)) for i in (0, 1)]
    moved, _ = wrap(optimizer.step)(tree(0), tree(1), optimizer.init(tree(0)))
    assert jax.tree.structure(moved) == jax.tree.structure(tree(0))
    assert_same(moved, optimizer.step(*lists, optimizer.init(lists[0]))[0])


def test_fit_saves_and_resumes_a_pytree(tmp_path):
    def fit(steps, **options):
        return psd.fit(
            lambda p, *_: (1.0, p), params=tree(0), optimizer=optim.adam(), steps=steps, **options
        )

    fit(2, checkpoint=tmp_path / "run.npz")
    run = fit(4, checkpoint=tmp_path / "run.npz")
    assert jax.tree.structure(run.params) == jax.tree.structure(tree(0))
    assert_same(run.params, fit(4).params, 0)


def test_adam_in_a_chain_is_optaxs():
    pair = transformation(optim.adam(0.1, weight_decay=0.2)), optax.adamw(0.1, weight_decay=0.2)
    assert_same(*(by_optax(optax.chain(optax.clip_by_global_norm(1.0), tx)) for tx in pair), 1e-4)


def test_it_takes_the_optimizers_steps_also_in_a_partition():
    optimizer = optim.adamspectral(optim.LinearDecay(0.1, 5), rank=2, out_axis=-1)
    params, state = tree(0), optimizer.init(tree(0))
    for seed in range(1, 5):
        params, state = optimizer.step(params, tree(seed), state)
    parts = dict.fromkeys([1, 2, 3], transformation(optimizer))
    assert_same(by_optax(parts[1]), params)
    assert_same(by_optax(optax.multi_transform(parts, lambda p: jax.tree.map(np.ndim, p))), params)


def test_an_update_needs_the_parameters():
    tx = transformation(optim.sgd())
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(tree(0), tx.init(tree(0)))
