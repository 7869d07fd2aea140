"""What is peculiar to PyTorch's tensors."""

import collections
import doctest
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import psd
from psd import _cupy, optim
from tests.frameworks.cases import OPERATORS, OPTIMIZERS, matrix, run
from tests.helpers import arrays_in, assert_close, assert_identical


def test_results_are_outside_the_graph(torch, dtype):
    weight = torch.nn.Parameter(torch.tensor(matrix().astype(dtype)))
    results = [operator(2 * weight) for operator in OPERATORS.values()]
    results += run(OPTIMIZERS["adamspectral"], weight, 2 * weight)
    for result in arrays_in(results):
        assert (type(result), result.dtype) == (torch.Tensor, weight.dtype)
        assert not result.requires_grad
    assert weight.requires_grad
    assert_identical(psd.to_device(weight, "cpu"), matrix().astype(dtype))


LAYOUTS = {
    "channels_last": lambda torch, x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda torch, x: x.mT.contiguous().mT,
    "strided": lambda torch, x: x.repeat_interleave(2, dim=-1)[..., ::2],
    "expanded": lambda torch, x: x[:, :1].expand(x.shape),
    "lazily_negated": lambda torch, x: torch.complex(x, x).conj().imag,
    "sparse": lambda torch, x: x.relu().to_sparse(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_matter(torch, layout):
    x = LAYOUTS[layout](torch, torch.tensor(matrix((12, 4, 3, 3))))
    plain, optimizer = np.array(x.to_dense().tolist(), np.float32), optim.adamspectral(rank=3)
    assert_close(psd.sharp(x), psd.sharp(plain), 1e-5)
    assert_close(run(optimizer, x, x)[0], run(optimizer, plain, plain)[0], 1e-5)


def test_late_and_missing_gradients_follow_torch_optim(torch):
    ours = collections.OrderedDict(a=torch.tensor(matrix()), b=torch.tensor(matrix((5,))))
    theirs = {name: x.clone() for name, x in ours.items()}
    optimizer = optim.adam(0.1, weight_decay=0.3)
    reference = torch.optim.AdamW(theirs.values(), 0.1, weight_decay=0.3)
    state = optimizer.init(ours)
    for step in range(12):
        theirs["a"].grad = torch.tensor(matrix(seed=step)) if step % 4 > 1 else None
        theirs["b"].grad = torch.tensor(matrix((5,), step))
        ours, state = optimizer.step(ours, {name: x.grad for name, x in theirs.items()}, state)
        reference.step()
    assert type(ours) is collections.OrderedDict
    for name, x in ours.items():
        assert_close(x, theirs[name], 1e-5)


def test_fit_accepts_a_function_that_calls_backward(torch):
    def quadratic(w, batch, rng):
        loss = ((w.requires_grad_() - 3) ** 2).sum() / 2
        loss.backward()
        return loss, w.grad

    start = torch.nn.Parameter(torch.zeros(2))
    result = psd.fit(quadratic, params=start, optimizer=optim.sgd(0.5), steps=3)
    assert result.history["loss"] == [9.0, 2.25, 0.5625]
    assert start.grad is None


def test_the_manuals_loop_trains_layers_inside_a_wrapper(torch):
    """The wrapper's names in ``state_dict`` differ from those in ``named_parameters``."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    page = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text(encoding="utf-8")
    section = page[: page.index("## A JAX function")]
    names, start = {}, {}
    for example in doctest.DocTestParser().get_examples(section):
        exec(example.source, names)
        if example.source.startswith("model ="):
            names["model"][1] = checkpoint_wrapper(names["model"][1])
            start = {name: p.detach().clone() for name, p in names["model"].named_parameters()}
    assert len(start) == 4
    for name, p in names["model"].named_parameters():
        assert (p - start[name]).abs().max() > 0.01


def test_the_device_meta_has_shapes_but_no_values(torch):
    x = torch.empty(3, 4, device="meta")
    assert all(slot.is_meta for slot in arrays_in(optim.adam().init(x)))
    with pytest.raises(ValueError, match="meta has no values"):
        psd.sharp(x)
    with pytest.raises(TypeError, match="on cpu, but its gradient is a torch array on meta"):
        run(optim.sgd(), torch.ones(3, 4), x)


def test_the_way_through_cupy_gives_the_same_steps(torch, monkeypatch):
    """Without a GPU, NumPy's DLPack stands in for CuPy's."""
    taken = []
    cupy = SimpleNamespace(from_dlpack=lambda x: taken.append(x) or np.from_dlpack(x))
    x = torch.nn.Parameter(torch.tensor(matrix()).bfloat16())
    expected = psd.sharp(x), run(OPTIMIZERS["adamspectral"], x, x)[0]
    monkeypatch.setattr(_cupy, "on_gpu", lambda number: cupy)
    actual = psd.sharp(x), run(OPTIMIZERS["adamspectral"], x, x)[0]
    assert all(map(torch.equal, actual, expected))
    assert len(taken) == 8
