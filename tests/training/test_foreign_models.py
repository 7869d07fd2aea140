"""The package's own models, given PyTorch's and JAX's arrays."""

import collections

import numpy as np
import pytest

import psd
from psd import optim
from tests.frameworks.conftest import jax, library, torch  # noqa: F401
from tests.helpers import arrays_in, assert_identical
from tests.training.checkpoints import MLP, RBM, X, Y, fit

# ruff: noqa: F811

METHODS = {
    "loss_and_grad": lambda put: MLP.loss_and_grad(*put((MLP.init(), X, Y)), rng=0),
    "apply": lambda put: MLP.apply(put(MLP.init()), x=put(X)),
    "init": lambda put: RBM.init(data=put(X)),
    "gibbs": lambda put: RBM.gibbs(put(RBM.init()), X, rng=0),
    "gradient": lambda put: RBM.gradient(RBM.init(), put(X), rng=0),
    "free_energy": lambda put: RBM.free_energy(*put((RBM.init(), X))),
    "sample": lambda put: RBM.sample(put(RBM.init()), 3, rng=0, burn_in=2),
}


def assert_same_in(library, actual, expected):
    assert all(isinstance(x, library.kind) for x in arrays_in(actual))
    assert_identical(library.get(actual), expected)


@pytest.mark.parametrize("name", METHODS)
def test_methods_give_the_kernels_bits_in_the_callers_library(library, name):
    assert_same_in(library, METHODS[name](library.put), METHODS[name](lambda tree: tree))


def test_classes_and_scores(library):
    params, x, y = library.put((MLP.init(), X, Y))
    assert isinstance(labels := MLP.predict(params, x), library.kind)
    assert labels.tolist() == MLP.predict(MLP.init(), X).tolist()
    assert MLP.evaluate(params, x, y) == MLP.evaluate(MLP.init(), X, Y)
    assert RBM.log_likelihood(library.put(RBM.init()), x) == RBM.log_likelihood(RBM.init(), X)


def test_the_data_is_not_copied(library):
    class Spy(psd.models.Layer):
        def forward(self, params, rows, key):
            shared.append(type(rows) is np.ndarray and np.shares_memory(rows, np.from_dlpack(x)))
            return rows, None

    net, shared, x = psd.models.Network(12, [Spy(), psd.models.Dense(3)]), [], library.put(X)
    net.predict(net.init(), x)
    psd.fit(net, x, Y, batch_size=None, steps=1)
    # The calls between these two measure a small sample, for the start and for the steps.
    assert shared[0] is shared[-1] is True


@pytest.mark.parametrize(("name", "call"), [("rbm", (RBM, X)), ("mlp", (MLP, X, Y))])
def test_fit_resumes_and_goes_on(library, path, name, call):
    foreign, whole = library.put(call), fit(name)
    fit(name, *foreign, steps=4, checkpoint=path)
    run = fit(name, *foreign, steps=7, checkpoint=path, validation=foreign[1:])
    run = fit(name, *foreign, steps=3, params=run.params, state=run.state)
    assert_same_in(library, (run.params, run.state), (whole.params, whole.state))


def test_the_users_functions_get_the_users_arrays(library):
    seen = {}

    def note(who, tree, result):
        seen[who] = all(isinstance(x, library.kind) for x in arrays_in(tree))
        return result

    psd.fit(
        *library.put((RBM, X)),
        steps=1,
        optimizer=optim.steepest(0.1, lambda x: note("geometry", x, x)),
        extras=lambda *args: note("extras", args, {}),
        validation=lambda params: note("validation", params, params["weight"].sum()),
        callbacks=[lambda run: note("callback", (run.params, run.state), None)],
    )
    assert seen == dict.fromkeys(["geometry", "extras", "validation", "callback"], True)


def test_a_diverged_run_comes_back_too(library):
    with pytest.raises(psd.DivergenceError) as caught:
        psd.fit(*library.put((MLP, X, Y)), optimizer=optim.sgd(1e12))
    assert isinstance(caught.value.run.params["0.bias"], library.kind)


def test_a_mix_of_libraries_and_tracing_are_refused(torch, jax):
    with pytest.raises(TypeError, match=r"a torch array.* a jax array"):
        psd.fit(MLP, torch.tensor(X), jax.numpy.array(Y))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(MLP.apply)(MLP.init(), X)


def test_a_functions_loaded_state_goes_on_in_the_library_of_its_parameters(library, path):
    def train(params, **options):
        bowl = lambda w, *_: ((w * w).sum(), 2 * w)  # noqa: E731
        return psd.fit(bowl, params=library.put(params), optimizer=optim.adam(), **options)

    train(X, steps=2, checkpoint=path)
    half, whole = psd.load(path), train(X, steps=4)
    run = train(half.params, state=half.state, steps=2)
    assert_same_in(library, (run.params, run.state), library.get((whole.params, whole.state)))


def test_an_ordered_dict_stays_one(torch):
    params = collections.OrderedDict({name: torch.tensor(p) for name, p in MLP.init().items()})
    for result in psd.fit(MLP, X, Y, params=params, steps=1).params, psd.to_device(params, "cpu"):
        assert type(result) is collections.OrderedDict


def test_a_module_is_not_its_parameters(torch):
    module = torch.nn.Linear(2, 2)
    for params in module, module.parameters(), torch.nn.ParameterDict(module.named_parameters()):
        with pytest.raises(TypeError, match=r"dict\(module.named_parameters"):
            optim.sgd().init(params)


def test_a_step_leaves_a_tensor_resizable(torch):
    w, optimizer = torch.ones(2), optim.adam()
    optimizer.step(w, w, optimizer.init(w))
    assert w.resize_(100).shape == (100,)


@pytest.mark.parametrize("kind", [psd.models.RBM, psd.models.Network])
def test_every_public_method_that_takes_arrays_is_bridged(kind):
    public = {name for name, x in vars(kind).items() if callable(x) and name[0] != "_"}
    assert {name for name in public if not hasattr(vars(kind)[name], "__wrapped__")} <= set(
        vars(psd.models.Model)
    )
