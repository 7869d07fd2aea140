"""`psd.torch.Spectral`, with the real schedulers, scalers and wrappers around it."""

import copy
import functools
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

from psd import optim
from psd._kernels.cpu import team
from tests.helpers import assert_close

torch = pytest.importorskip("torch")
from psd.torch import Spectral  # noqa: E402

nn, schedulers = torch.nn, torch.optim.lr_scheduler
X = torch.randn(64, 10, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


def network(dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Linear(10, 48), nn.LayerNorm(48), nn.Tanh(), nn.Linear(48, 40), nn.Linear(40, 3)
    return nn.Sequential(*layers).to(dtype)


def backward(model, rows=slice(None)):
    model.zero_grad()
    loss = nn.functional.cross_entropy(model(X[rows].to(model[0].weight.dtype)), Y[rows])
    loss.backward()
    return loss


def train(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        loss = optimizer.step(lambda: backward(model))
        if scheduler:
            scheduler.step()
    return loss.item()


def assert_same(model, other, tolerance=0):
    for a, b in zip(model.parameters(), other.parameters(), strict=True):
        assert_close(a.detach().float(), b.detach().float(), tolerance)


def spectral_names(model, **options):
    groups = Spectral(model, **options).param_groups
    assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))
    return [name for group in groups if group["rule"] is not optim.adam for name in group["names"]]


def test_it_takes_the_pure_rules_steps_in_place():
    model, rule = network(), optim.adamspectral
    optimizer, pointers = (
        Spectral(model, 0.01, 0.1, rule=rule),
        [*map(torch.Tensor.data_ptr, model.parameters())],
    )
    pure = optim.partition(
        {"4.*": optim.adam(0.01, weight_decay=0.1)}, rule(0.01, weight_decay=0.1)
    )
    params = {name: p.detach().clone() for name, p in model.named_parameters()}
    state = pure.init(params)
    for _ in range(4):
        backward(model)
        params, state = pure.step(params, {k: p.grad for k, p in model.named_parameters()}, state)
        optimizer.step()
    for name in "0.weight", "3.weight", "4.weight", "4.bias":
        assert torch.equal(model.get_parameter(name), params[name])
    assert pointers == [p.data_ptr() for p in model.parameters()]


def test_the_steps_are_the_same_on_any_number_of_pytorchs_threads(monkeypatch):
    gradients, before, ends = (
        torch.randn(4, 300, 200, generator=torch.manual_seed(0)),
        torch.get_num_threads(),
        [],
    )
    monkeypatch.setattr(team._team, "wake", lambda: pytest.fail("psd's own threads were called"))
    monkeypatch.setattr(team._team, "awake_until", 0.0)
    for threads in 1, 3:
        ends.append(weight := torch.zeros(300, 200))
        optimizer = Spectral([weight])
        torch.set_num_threads(threads)
        try:
            for weight.grad in gradients:
                optimizer.step()
        finally:
            torch.set_num_threads(before)
    assert ends[0].any()
    assert torch.equal(*ends)


@pytest.mark.parametrize("options", [{}, {"stack_axes": 1}], ids=str)
@pytest.mark.parametrize("rule", [optim.kronspectral, optim.adamspectral])
def test_filters_in_any_layout_take_the_pure_steps_and_hold_no_old_state(rule, options):
    start, *gradients = torch.randn(6, 8, 6, 3, 3, generator=torch.manual_seed(0))
    weight = start.to(memory_format=torch.channels_last)
    optimizer = Spectral([weight], 0.01, rule=functools.partial(rule, **options))
    pure, memory = rule(0.01, **options), []
    state = pure.init(start)
    for gradient in gradients:
        weight.grad = gradient.to(memory_format=torch.channels_last)
        optimizer.step()
        start, state = pure.step(start, gradient, state)
        memory.append(weakref.ref(optimizer.state[weight]["momentum"]))
    assert_close(weight, start, 1e-5)
    assert len({id(x()) for x in memory if x() is not None}) == 1


def _edit_state(optimizer, edit):
    for own in optimizer.state.values():
        own["momentum"] = edit(own["momentum"])


def _turned(x):
    return x.view(x.shape[1], -1).T if x.ndim == 2 else x


def _new_memory(model, optimizer):
    model[0].weight.data = model[0].weight.data.clone()


def _transpose_in_place(model, optimizer):
    model[3].weight.data = _turned(model[3].weight.data)


EDITS = {
    "new memory": _new_memory,
    "other strides": _transpose_in_place,
    "shared memory": lambda model, _: model.share_memory(),
    "float64": lambda model, _: model.double(),
    "frozen": lambda model, _: model[3].requires_grad_(False),
    "a new slot": lambda _, x: _edit_state(x, torch.zeros_like),
    "a slot written to": lambda _, x: _edit_state(x, torch.Tensor.zero_),
    "a slot in other strides": lambda _, x: _edit_state(x, _turned),
    "a shared slot": lambda _, x: _edit_state(x, torch.Tensor.share_memory_),
    "another count": lambda _, x: next(iter(x.state.values())).update(step=20),
    "a float count": lambda _, x: next(iter(x.state.values())).update(step=20.0),
    "no state": lambda _, x: x.state.clear(),
    "loaded": lambda _, x: x.load_state_dict(x.state_dict()),
    "a new setting": lambda _, x: x.param_groups[0].update(momentum=0.5, weight_decay=0.1),
    "a new group": lambda _, x: x.param_groups.append(x.param_groups.pop() | {"lr": 0.1}),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_steps_counts_as_it_would_for_a_fresh_copy(edit):
    optimizer = Spectral(model := network(), 0.01)
    train(model, optimizer, 3)
    EDITS[edit](model, optimizer)
    copied = copy.deepcopy((model, optimizer))
    for pair in (model, optimizer), copied:
        train(*pair, 3)
    assert_same(model, copied[0])
    for ours, theirs in zip(optimizer.state.values(), copied[1].state.values(), strict=True):
        assert ours["step"] == theirs["step"]
        assert torch.equal(ours["momentum"], theirs["momentum"])


def test_a_weight_that_is_pruned_in_its_own_memory_goes_on():
    weight = torch.zeros(5, 4)
    optimizer = Spectral([weight], 0.5, rule=optim.sgd)
    for rows in 5, 3:
        weight.data = weight.data[:rows]
        weight.grad = torch.ones(rows, 4)
        optimizer.step()
    assert torch.equal(weight, -torch.ones(3, 4))


def test_a_rule_may_choose_its_own_step_sizes():
    weights = [torch.zeros(2), torch.zeros(2)]
    optimizer = Spectral(weights, 0.5, rule=lambda lr: optim.sgd({"0": lr, "1": lambda t: t * lr}))
    for _ in range(3):
        weights[0].grad, weights[1].grad = torch.ones(2, 2)
        optimizer.step()
    assert torch.stack(weights).tolist() == [[-1.5, -1.5]] * 2
    weights[1].grad = None
    optimizer.param_groups[0]["rule"] = lambda lr: optim.sgd(2 * lr)
    optimizer.step()
    assert torch.stack(weights).tolist() == [[-2.5, -2.5], [-1.5, -1.5]]


def test_a_graph_from_before_a_step_is_refused():
    backward(model := network())
    loss = model(X).sum()
    Spectral(model).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_routing():
    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.lm_head, self.words = nn.Linear(8, 20), nn.Embedding(20, 8)
            self.pos_embed, self.cls = (nn.Parameter(torch.ones(x)) for x in [(5, 8), (1, 1, 8)])
            self.block, self.norm = nn.TransformerEncoderLayer(8, 2, 16), nn.LayerNorm((5, 8))

    names = "self_attn.in_proj_", "self_attn.out_proj.", "linear1.", "linear2."
    hidden, model = [f"block.{name}weight" for name in names], Transformer()
    assert spectral_names(model) == hidden
    assert spectral_names(model, head=model.block.linear2) == ["lm_head.weight", *hidden[:3]]
    model.tied = model.lm_head
    del model.lm_head
    model.tied.weight = model.words.weight
    assert spectral_names(model) == hidden
    assert all(name in repr(Spectral(model)) for name, _ in model.named_parameters())
    recurrent = nn.ModuleDict({"fc": nn.Linear(4, 2), "lstm": nn.LSTM(4, 4)})
    recurrent.wpe, recurrent.member_weights = (nn.Parameter(torch.ones(3, 4)) for _ in range(2))
    assert spectral_names(recurrent) == ["member_weights", "lstm.weight_ih_l0", "lstm.weight_hh_l0"]
    cnn = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 4), nn.Linear(4, 1))
    assert spectral_names(cnn) == ["0.weight", "2.weight"]


def test_groups_and_late_gradients_follow_adamw():
    models = network(), network()
    makers = functools.partial(Spectral, rule=optim.adam), torch.optim.AdamW
    for model, make in zip(models, makers, strict=True):
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[3].parameters()}]
        optimizer = make(groups, lr=0.01, weight_decay=0.2)
        for step in range(8):
            backward(model)
            if step % 3 == 0:
                model[0].bias.grad = None
            if step == 4:
                optimizer.add_param_group({"params": model[4].parameters(), "weight_decay": 0.0})
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    assert_same(*models, 1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: schedulers.StepLR(x, 2),
        lambda x: schedulers.CosineAnnealingLR(x, 6),
        lambda x: schedulers.LambdaLR(x, lambda step: step / 6),
        lambda x: schedulers.OneCycleLR(x, 0.1, total_steps=7),
        lambda x: schedulers.CyclicLR(x, 0.01, 0.1, step_size_up=2),
    ],
)
def test_schedulers_drive_it_as_they_drive_sgd(make):
    models = network(), network()
    makers = functools.partial(Spectral, rule=optim.sgd), torch.optim.SGD
    for model, kind in zip(models, makers, strict=True):
        optimizer = kind(model.parameters(), lr=0.1, momentum=0.5)
        train(model, optimizer, 6, make(optimizer))
    assert_same(*models, 1e-5)


@pytest.mark.parametrize("momenta", [(0.9, 0.0, 0.9), (0.0, 0.5, 0.9)])
def test_the_momentum_may_pass_through_zero(momenta):
    weight, velocity, distance = torch.zeros(3), 0.0, 0.0
    optimizer, weight.grad = Spectral([weight], 1.0, rule=optim.sgd), torch.ones(3)
    for momentum in momenta:
        optimizer.param_groups[0]["momentum"] = momentum
        optimizer.step()
        velocity = momentum * velocity + 1
        distance += velocity
    assert weight.tolist() == pytest.approx([-distance] * 3)


def test_the_default_learns_under_one_cycle_and_plateaus():
    optimizer = Spectral(model := network())
    assert (
        train(model, optimizer, 40, schedulers.OneCycleLR(optimizer, 0.03, total_steps=41)) < 0.02
    )
    plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0)
    rate = optimizer.param_groups[0]["lr"]
    for loss in 1, 2:
        plateau.step(loss)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate / 10)


def test_a_grad_scaler_skips_an_overflow_and_changes_nothing_else():
    model, plain, scaler = network(), network(), torch.amp.GradScaler("cpu")
    optimizer = Spectral(model)
    for factor in 1, torch.inf, 1:
        model.zero_grad()
        scaler.scale(factor * nn.functional.cross_entropy(model(X), Y)).backward()
        scaler.step(optimizer)
        scaler.update()
    train(plain, Spectral(plain), 2)
    assert_same(model, plain)


@pytest.mark.parametrize("value", [torch.nan, 1e25])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_gradient_that_is_not_finite_is_named_and_nothing_moves(value, steps):
    optimizer = Spectral(model := network())
    for _ in range(steps):
        train(model, optimizer, 1)
    before = copy.deepcopy((model, optimizer.state_dict()["state"]))
    backward(model)
    model[4].bias.grad[0] = value
    with pytest.raises(ValueError, match=r"'4.bias'"):
        optimizer.step()
    assert_same(model, before[0])
    torch.testing.assert_close(optimizer.state_dict()["state"], before[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)]
)
def test_a_run_goes_on_in_a_wider_dtype(dtypes):
    optimizer = Spectral(model := network(dtypes[0]))
    before = train(model, optimizer, 3)
    assert train(model.to(dtypes[1]), optimizer, 5) < before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_loses_no_step_and_allows_edits(dtype):
    weight = nn.Parameter(torch.ones(4, 4, dtype=dtype))
    weight.grad, optimizer = torch.ones_like(weight), Spectral([weight], 1e-4, rule=optim.sgd)
    for _ in range(500):
        optimizer.step()
    assert weight.flatten().tolist() == pytest.approx([0.95] * 16, abs=0.003)
    weight.data.fill_(2)
    optimizer.step()
    assert weight.flatten().tolist() == pytest.approx([2] * 16, abs=0.01)


def test_sparse_gradients_give_the_dense_steps():
    tables = []
    for is_sparse in False, True:
        torch.manual_seed(0)
        tables.append(table := nn.Embedding(9, 4, sparse=is_sparse))
        optimizer = Spectral(table, 0.1)
        for rows in [1, 1, 5], [2, 5]:
            table.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
    assert_same(*tables, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_it_resumes_exactly_through_plain_torch_load(tmp_path, dtype):
    def start():
        optimizer = Spectral(model := network(dtype))
        return model, optimizer, schedulers.OneCycleLR(optimizer, 0.02, total_steps=9)

    whole, resumed = start(), start()
    train(*whole[:2], 3, whole[2])
    torch.save([x.state_dict() for x in whole], tmp_path / "run.pt")
    for part, saved in zip(resumed, torch.load(tmp_path / "run.pt"), strict=True):
        part.load_state_dict(saved)
    copied = copy.deepcopy(whole)
    for model, optimizer, scheduler in whole, resumed:
        train(model, optimizer, 5, scheduler)
    assert_same(whole[0], resumed[0])
    assert repr(copied[1]).count("\n") == repr(whole[1]).count("\n")
    with pytest.raises(ValueError, match="groups with the rules"):
        Spectral(network(), rule=optim.muon).load_state_dict(whole[1].state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"weight_decay": "0"},
        {"momentum": 1},
        {"rule": optim.muon()},
        {"head": nn.Tanh()},
    ],
)
def test_a_bad_setting_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Spectral(network(), **options)


@pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)
def test_lightning_trains_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = Spectral(self, 0.01)
            return [optimizer], [schedulers.StepLR(optimizer, 1, 0.9)]

    def fit(epochs, **options):
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", plugins=[alone], **quiet)
        trainer.fit(
            task := Task(), torch.utils.data.DataLoader([(X, Y)], batch_size=None), **options
        )
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        return task.model

    # Left to itself, Lightning would start MPI to look for a cluster.
    alone, plain = lightning.fabric.plugins.environments.LightningEnvironment(), network()
    optimizer = Spectral(plain, 0.01)
    train(plain, optimizer, 5, schedulers.StepLR(optimizer, 1, 0.9))
    fit(2)
    assert_same(fit(5, ckpt_path=tmp_path / "run.ckpt"), plain)


def on_rank(rank, folder):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, alone = network(torch.float64), network(torch.float64)
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = Spectral(wrapped, 0.01)
    for _ in range(4):
        wrapped.zero_grad()
        nn.functional.cross_entropy(wrapped(X[rank::2].double()), Y[rank::2]).backward()
        optimizer.step()
    train(alone, Spectral(alone, 0.01), 4)
    assert_same(model, alone, 1e-4)
    distributed.all_gather_object(everyones := [None, None], model)
    assert_same(*everyones)
    with pytest.raises(TypeError, match="is sharded"):
        Spectral(fully_shard(network()))
    distributed.destroy_process_group()


def test_two_ranks_train_as_one_and_sharding_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    code = "from tests.frameworks.test_torch_optimizer import *; on_rank({}, sys.argv[1])"
    options = {"cwd": Path(__file__).parents[2], "stderr": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "-c", code.format(i), tmp_path], **options)
        for i in (0, 1)
    ]
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], errors
