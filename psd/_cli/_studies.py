"""The published experiments, each with the paper's protocol and a short one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..models import CNN, RBM, Network

_EUCLIDEAN = ("sgd", "adagrad", "rmsprop")
_SPECTRAL = ("ssd", "adaspectral", "rmsspectral")


@dataclass(frozen=True)
class Protocol:
    """What to train, and for how long.

    Attributes
    ----------
    budgets : dict from optimizer to lengths of runs
        Each length is a run of its own, in steps for an RBM and epochs for a network. "default"
        is the choice of `psd.fit`, and the rest are presets.
    batch_size : int or None
        None is each optimizer's own.
    sweeps : dict from optimizer to multiples of its preset step size
        These optimizers get the default's schedule and a step size chosen on validation rows, at
        their first length. The others keep the paper's constant step size.
    target : float or None
        An optimizer stops at the first length that reaches this score.
    equal_time : bool
        Every run stops when it has used the first run's seconds.
    scored : {"test", "training"}
    """

    model: RBM | Network
    budgets: Mapping[str, tuple[int, ...]]
    batch_size: int | None = None
    sweeps: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    target: float | None = None
    equal_time: bool = False
    scored: str = "test"


@dataclass(frozen=True)
class Study:
    """One experiment."""

    data: str
    published: str
    paper: Protocol
    short: Protocol
    whitens: bool = False


def _each(names: tuple[str, ...], length: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(names, (length,))


def _plain(hidden: int, gibbs_steps: int) -> RBM:
    """Trained by plain PCD-k, as in the papers."""
    return RBM(784, hidden, gibbs_steps, balance_modes=False)


def _small_rbm(hidden: int, published: str, steps: int) -> Study:
    return Study(
        "mnist",
        published,
        paper=Protocol(_plain(hidden, 25), _each(("sgd", "ssd"), 30_000), batch_size=2 * hidden),
        short=Protocol(RBM(784, hidden, 2), {"default": (steps,)}),
    )


_PAPER_RBM, _RBM = _plain(500, 25), RBM(784, 500)
_MNIST_CNN = CNN((28, 28, 1), channels=[64, 64], dense=[128, 10])

STUDIES = {
    "mnist-rbm": Study(
        "mnist",
        "test log p: RMSspectral -85.94, SSD -86.04, SGD -90.29",
        paper=Protocol(_PAPER_RBM, _each(_EUCLIDEAN + _SPECTRAL, 50_000)),
        short=Protocol(_RBM, {"default": (15_000,)}),
    ),
    "mnist-rbm-race": Study(
        "mnist",
        "training log p at the cost of 10,000 SGD steps: SGD -91.7, RMSprop -89.6, ADAgrad -86.3, "
        "SSD -85.9, RMSspectral -84.8, ADAspectral -83.9",
        paper=Protocol(
            _PAPER_RBM, _each(_EUCLIDEAN + _SPECTRAL, 10_000), equal_time=True, scored="training"
        ),
        short=Protocol(
            _plain(500, 5),
            {"default": (700, 1500, 3000)} | dict.fromkeys(_EUCLIDEAN, (1800, 4500)),
            batch_size=250,
            sweeps={"sgd": (2, 4, 8), "adagrad": (1, 2, 4), "rmsprop": (5, 10, 20)},
            target=-92.0,
        ),
    ),
    "mnist-rbm-25": _small_rbm(25, "test log p: SSD -129.76, SGD -131.73", steps=30_000),
    "mnist-rbm-100": _small_rbm(100, "test log p: SSD -97.11, SGD -101.78", steps=10_000),
    "silhouettes-rbm": Study(
        "silhouettes",
        "test log p: RMSspectral -106.18, RMSprop -109.01",
        paper=Protocol(_PAPER_RBM, _each(("rmsprop", "rmsspectral"), 10_000)),
        short=Protocol(RBM(784, 500, gibbs_steps=10), {"default": (5000,)}),
    ),
    "mnist-cnn": Study(
        "mnist",
        "test accuracy: 99.15% after 40 epochs",
        paper=Protocol(_MNIST_CNN, _each(("rmsprop", "rmsspectral"), 40)),
        short=Protocol(_MNIST_CNN, {"default": (1, 2, 3)}, target=99.15),
    ),
    "cifar10-cnn": Study(
        "cifar10",
        "test accuracy: about 71%",
        paper=Protocol(
            CNN((32, 32, 3), channels=[32, 32, 64], dense=[64, 10]),
            _each(("rmsprop", "rmsspectral"), 40),
        ),
        short=Protocol(
            CNN((32, 32, 3), channels=[64, 128, 128], dense=[256, 10], kernel_size=3, dropout=0.3),
            {"default": (5,)},
        ),
        whitens=True,
    ),
}
