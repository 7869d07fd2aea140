"""The optimizer that finds its own step sizes: the default for functions and users' models."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _checks, _kernels, _tree
from .._backend import Array, asarray_like, detached, namespace, to_numpy
from .._kinds import storable
from .._tree import Tree
from . import _lbfgs
from ._adaptive import Clock, Matrix, Vector
from ._lbfgs import Memory, Objective, Point
from ._optimizer import NotFiniteError
from ._packing import Packing

# Up to this many entries, an eigendecomposition and a second gradient at each step are affordable.
_FEW = 64
# Up to this many, `Correlations` keeps enough directions for all the outputs of a linear model.
_SEVERAL = 4096
# A step is too long if it changes the batch's gradient by this many times its usual size.
_JUMP = 10
_MOST_HALVINGS = 30
# The first noisy steps are this share of the step that a line search finds on one batch.
_FIRST_SHARE = 0.1


@storable("automatic_state")
class AutomaticState(NamedTuple):
    """What `Automatic` carries from step to step."""

    step: int
    start: Array  # where the current method began, as one vector
    memory: Memory | None = None  # while L-BFGS lasts; the other fields are for the steps after it
    first_noisy_step: int = 0
    vector: Vector | None = None
    matrices: dict[str, Matrix] | None = None


class Layout(Packing):
    """The parameters as one vector, which ends with the matrices that take spectral steps."""

    def __init__(self, params: Tree, is_diagonal: bool) -> None:
        self.tree, self.is_diagonal = params, is_diagonal
        leaves = _tree.flatten("params", params)
        sizes = {name: math.prod(x.shape) for name, x in leaves.items()}
        self.is_small = sum(sizes.values()) <= _FEW and not is_diagonal
        self.matrices = {
            name: (x.shape[0], sizes[name] // x.shape[0])
            for name, x in leaves.items()
            if not (self.is_small or is_diagonal) and x.ndim > 1 and 1 < x.shape[0] < sizes[name]
        }
        # A lone matrix is usually a linear model's, whose correlations are those of its columns.
        if len(self.matrices) == 1 and sum(sizes.values()) <= _SEVERAL:
            self.matrices = {}
        # The order of a dict may differ between processes, and after a checkpoint.
        names = sorted(leaves, key=lambda name: (name in self.matrices, name))
        super().__init__({name: leaves[name] for name in names})
        self.vector = slice(0, sum(sizes[name] for name in names if name not in self.matrices))

    def as_params(self, x: Array) -> Tree:
        """A vector in the structure of the parameters."""
        return _tree.unflatten(self.tree, self.unpack(x))

    def matrix(self, x: Array, name: str) -> Array:
        """One of the matrices in a vector."""
        return self.xp.reshape(x[self.spans[name]], self.matrices[name])

    def on_vectors(self, objective: Callable[[Tree], tuple[Any, Tree]]) -> Objective:
        """The objective as a function of a vector, whose loss is infinite wherever it fails."""

        def evaluate(x: Array) -> tuple[float, Array]:
            try:
                loss, grads = objective(self.as_params(x))
            # A trial may leave the function's domain. The next step meets any other fault again.
            except Exception:
                return math.inf, x
            gradient = self.pack(_tree.flatten_gradients(grads, self.leaves, self.tree))
            is_finite = math.isfinite(_number(loss) + _largest(gradient))
            return _number(loss) if is_finite else math.inf, gradient

        return evaluate


def _number(loss: Any) -> float:
    return 0.0 if loss is None else float(detached(loss))


def _largest(x: Array) -> float:
    return float(_kernels.largest_magnitude(x))


@storable("automatic")
@dataclass(frozen=True)
class Automatic:
    """An optimizer that finds its own step sizes. It is `psd.fit`'s default for a function.

    It starts as L-BFGS, with a line search for the strong Wolfe conditions and a secant step to
    refine it. For ``n`` entries it keeps ``min(2 n, 2**18 / n)`` pairs, and at least 10. That lasts
    until the search fails, or a step's gradient differs from the one that the last search saw at
    the same point, which shows noise. From then on each entry ``x`` has a step size ``a``, which
    starts from a line search and grows while the gradient ``g`` agrees with its mean ``m``::

        r = the running root mean square of g
        x ← x - a * (0.81 * m + 0.19 * g) / r
        h = g * m / min(g**2 + 4 * m**2, r**2), clipped to [-1, 1]
        a ← a * (1 + min(0.28 * h, 0.32 * h)) * left / (left + 1)
        m ← 0.9 * m + 0.1 * g

    ``left`` counts the steps to the end. The rest depends on the number of entries:

    - Up to 64, ``g`` and ``m`` are first multiplied by ``(A C A)^(-1/2) A``, where ``C`` is the
      running covariance of the gradients and ``A = diag(a)``. Each step is tried on its own batch,
      and halved while it leaves the function's domain or changes the gradient tenfold. An
      ``a`` also grows if that shows it to be too short to average the noise away. When the
      gradients have fallen to a thousandth of their spread in ``C``, the method starts afresh.
    - With more, ``g`` and ``m`` are first multiplied by ``S P S^-1``, and the move by its
      transpose. ``S`` is the diagonal spread of the gradient's changes, and ``P`` shrinks up to 64
      leading eigenvectors of their correlation matrix, until none is much stronger than the last.
    - With more, and two matrices or one beyond 4,096 entries, there is no ``P``. A matrix follows
      the direction of `adamspectral`, with an ``a`` for each row and column, and ``h`` is the
      cosine between that line's last step and its way downhill.

    In the last two cases, no ``a`` at the ``t``-th step is below
    ``0.2 * distance travelled / sqrt(t) * left / steps``, or outside a matrix twice that.

    Parameters
    ----------
    steps : int
        The step at which the run ends. After it, nothing moves.
    diagonal : bool
        Treat every entry by itself, with no covariance and no spectral steps. Only such steps lead
        to the right point if the parameters are clipped to bounds between them.

    Examples
    --------
    >>> def bowl(w):
    ...     return ((w - 2000) ** 2).sum() / 2, w - 2000
    >>> opt, w = psd.optim.Automatic(steps=5), np.zeros(2)
    >>> state = opt.init(w)
    >>> for _ in range(5):
    ...     loss, gradient = bowl(w)
    ...     w, state = opt.step(w, gradient, state, loss=loss, objective=bowl)
    >>> w.round(6)
    array([2000., 2000.])
    """

    steps: int
    diagonal: bool = False

    def __post_init__(self) -> None:
        diagonal = _checks.flag("diagonal", self.diagonal)
        _checks.store(self, steps=_checks.count("steps", self.steps), diagonal=diagonal)

    def init(self, params: Tree) -> AutomaticState:
        """The state before the first step.

        Parameters
        ----------
        params : array, or nested dicts, lists and tuples of arrays
        """
        layout = Layout(params, self.diagonal)
        return AutomaticState(0, layout.pack(layout.leaves))

    def step(
        self,
        params: Tree,
        grads: Tree,
        state: AutomaticState,
        *,
        loss: Any,
        objective: Callable[[Tree], tuple[Any, Tree]],
    ) -> tuple[Tree, AutomaticState]:
        """Take one step. No input is written to.

        Parameters
        ----------
        params, grads : arrays, or nested dicts, lists and tuples of arrays
            With the same names and shapes. A gradient of None leaves its parameter alone.
        state : tree of arrays
            From `init` or the last step.
        loss : number or None
            The loss at ``params``, if it is known.
        objective : function
            From other parameters to their ``(loss, grads)``, on the same batch and noise.

        Returns
        -------
        params, state
        """
        if self._has_stopped(state.step):
            return params, state._replace(step=state.step + 1)
        layout = Layout(params, self.diagonal)
        given = _tree.flatten_gradients(grads, layout.leaves, params)
        here = Point(layout.pack(layout.leaves), _number(loss), layout.pack(given))
        if not math.isfinite(_largest(here.gradient)):
            name = next(name for name, g in given.items() if not math.isfinite(_largest(g)))
            error = NotFiniteError(f"grads[{name!r}] must be finite, but holds NaN or infinity")
            error.name = name
            raise error
        x, evaluate, is_free = here.x, layout.on_vectors(objective), layout.free_entries(given)
        is_free = 1.0 if is_free is None else is_free
        with np.errstate(all="ignore"):
            if not state.vector:
                is_exact = not state.memory or _agree(here.gradient, state.memory.gradient)
                if is_exact and (found := _lbfgs.step(evaluate, here, state.memory, is_free)):
                    x, state = found[0].x, state._replace(memory=found[1])
                else:
                    has_noise = not (is_exact and state.memory)
                    state = _noisy_start(layout, evaluate, here, state.step, has_noise)
            elif layout.is_small and state.vector.is_stale(here.gradient):
                state = _noisy_start(layout, evaluate, here, state.step)
            if state.vector:
                count = state.step + 1 - state.first_noisy_step
                clock = Clock(count, self.steps - state.step, self.steps)
                move, state = _noisy_move(layout, here, state, clock)
                move *= is_free
                x, state = _checked(layout, evaluate, here, move, state, clock)
        return layout.as_params(x), state._replace(step=state.step + 1)

    def _has_stopped(self, step: int) -> bool:
        return step >= self.steps


def _noisy_move(
    layout: Layout, here: Point, state: AutomaticState, clock: Clock
) -> tuple[Array, AutomaticState]:
    assert state.vector is not None
    assert state.matrices is not None
    arrays, matrices = (here.x, state.start, here.gradient), {}
    x, start, gradient = (array[layout.vector] for array in arrays)
    move, vector = state.vector.step(x, start, gradient, clock)
    moves = [move]
    for name in sorted(layout.matrices):
        x, start, gradient = (layout.matrix(array, name) for array in arrays)
        move, matrices[name] = state.matrices[name].step(x, start, gradient, clock)
        moves.append(layout.xp.reshape(move, (-1,)))
    return layout.xp.concat(moves), state._replace(vector=vector, matrices=matrices)


def _agree(gradient: Array, expected: Array) -> bool:
    """Whether two gradients differ by no more than rounding."""
    tolerance = math.sqrt(namespace(gradient).finfo(gradient.dtype).eps)
    return _largest(gradient - expected) <= tolerance * _largest(expected)


def _first_sizes(layout: Layout, objective: Objective, here: Point) -> Array:
    """The first noisy step sizes. They come from line searches, or are too short to do harm."""
    xp, x = layout.xp, here.x
    if not _agree(objective(x)[1], here.gradient):
        # The function has noise of its own, which would mislead a search.
        return xp.full_like(x, _lbfgs.FIRST_LENGTH)
    if not (found := _lbfgs.search_by_signs(objective, here)):
        return xp.finfo(x.dtype).eps * xp.where(x == 0, xp.ones_like(x), xp.abs(x))
    lengths = np.full(x.shape[0], found[0])
    # An entry with a weak gradient would be slow to learn that it needs far longer steps.
    for i, unit in enumerate(np.eye(x.shape[0]) if layout.is_small else ()):
        direction = -xp.sign(here.gradient) * asarray_like(unit, x, x.dtype)
        if own := _lbfgs.line_search(objective, here, direction, found[0]):
            lengths[i] = max(own[0], found[0])
    return asarray_like(_FIRST_SHARE * lengths, x, x.dtype)


def _noisy_start(
    layout: Layout, objective: Objective, here: Point, step: int, has_noise: bool = True
) -> AutomaticState:
    sizes = _first_sizes(layout, objective, here)
    span = layout.vector
    # Where L-BFGS has finished, the gradient's changes are rounding, which must not be followed.
    decorrelates = has_noise and not (layout.is_diagonal or layout.matrices)
    vector = Vector.start(sizes[span], here.gradient[span], layout.is_small, decorrelates)
    matrices = {name: Matrix.start(layout.matrix(sizes, name)) for name in layout.matrices}
    return AutomaticState(step, here.x, None, step, vector, matrices)


def _checked(
    layout: Layout,
    objective: Objective,
    here: Point,
    move: Array,
    state: AutomaticState,
    clock: Clock,
) -> tuple[Array, AutomaticState]:
    """The point after a move, which is halved while it leaves the domain or meets a cliff."""
    xp, vector, span = layout.xp, state.vector, layout.vector
    assert vector is not None
    for _ in range(_MOST_HALVINGS):
        x = here.x + move
        if layout.is_small:
            loss, gradient = objective(x)
            change = to_numpy(gradient - here.gradient)
            jumps = _lbfgs.ratio(change, vector.spread())
            is_sound = loss < math.inf and _largest(jumps) <= _JUMP
            if is_sound:
                vector = vector.lengthened(change, clock)
        else:
            # Most domains end at 0, so only a step that crosses it is worth a second gradient.
            side = xp.sign(state.start[span])
            crosses = xp.any((side * here.x[span] > 0) & (side * x[span] <= 0))
            is_sound = not crosses or objective(x)[0] < math.inf
        if is_sound:
            return x, state._replace(vector=vector)
        move, vector = move / 2, vector._replace(sizes=vector.sizes / 2)
    return here.x, state._replace(vector=vector)
