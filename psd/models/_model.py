"""The contract between a model and `psd.fit`."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

from .. import _checks, _kernels, _tree, optim
from .._backend import Array, cast, namespace, zeros_like
from .._tree import Leaves, Tree
from ._shares import Share, key_from_row


class Model:
    """What `psd.fit` trains. A model is a frozen description: it holds no weights.

    A subclass needs `batch_gradient`, and `initial_params` unless `psd.fit` is given ``params``.
    The other methods have defaults. ``data`` and ``batch`` are tuples of arrays with the same
    number of rows, one for each array that `psd.fit` was given. ``key`` is an integer, from which
    ``numpy.random.default_rng(key)`` makes the only random numbers that a method may use.

    Attributes
    ----------
    takes_views : bool
        Whether `psd.fit` hands the model PyTorch's and JAX's arrays as NumPy's or CuPy's views.
    takes_labels : bool
        If not, `psd.fit` refuses a second array of data, which would pass for ``sample_weight``.
    """

    takes_views: ClassVar[bool] = False
    takes_labels: ClassVar[bool] = True

    @property
    def state_names(self) -> tuple[str, ...]:
        """Parameters that `after_step` sets, and that no gradient trains."""
        return ()

    def initial_params(self, data: tuple[Array, ...], key: int) -> Tree:
        """The parameters from which to train. `psd.fit` moves them to the data's device.

        Parameters
        ----------
        data : tuple of arrays of shape (rows, ...)
        key : int
        """
        raise TypeError(f"{type(self).__name__} has no initial_params, so fit needs params=")

    def batch_gradient(
        self, params: Tree, batch: tuple[Array, ...], carry: Tree, key: int
    ) -> tuple[Array | None, Tree, Tree]:
        """The mean loss of a batch, its gradient, and what the next batch needs from this one.

        Parameters
        ----------
        params : array, or nested dicts, lists and tuples of arrays
        batch : tuple of arrays of shape (batch_size, ...)
        carry : tree of arrays and numbers
            What the last call returned, such as Markov chains. It is None at the first step.
        key : int

        Returns
        -------
        loss : number, or None if it is not known
        grads : with the structure and shapes of ``params``
            A gradient of None leaves its parameter alone.
        carry : tree of arrays and numbers, or None
            Checkpoints keep it. Return new arrays, and do not write to the old ones.
        """
        raise NotImplementedError(f"{type(self).__name__} must define batch_gradient")

    def after_step(self, params: Tree, carry: Tree) -> Tree:
        """The parameters to keep after the optimizer's step: for constraints and running means.

        Parameters
        ----------
        params : array, or nested dicts, lists and tuples of arrays
        carry : tree of arrays and numbers
            From this step's `batch_gradient`.
        """
        return params

    def calibrated(self, params: Tree, data: tuple[Array, ...], batch_size: int) -> Tree:
        """The parameters with their statistics measured anew, as running means lag behind.

        `psd.fit` calls it before validation and callbacks, and at the end. It may change only what
        `batch_gradient` does not read.

        Parameters
        ----------
        params : array, or nested dicts, lists and tuples of arrays
        data : tuple of arrays of shape (rows, ...)
        batch_size : int
        """
        return params

    def finished(
        self, params: Tree, batches: Iterator[tuple[Array, ...]], steps: int, key: int
    ) -> Tree:
        """The parameters to keep after the last step of a run with the model's default optimizer.

        Parameters
        ----------
        params : array, or nested dicts, lists and tuples of arrays
        batches : iterator of tuples of arrays of shape (batch_size, ...)
            Those that further steps would get, without end.
        steps : int
            The step at which the run ends.
        key : int
        """
        return params

    def scores(self, params: Tree, data: tuple[Array, ...]) -> dict[str, float]:
        """How well the parameters fit some rows. ``"loss"`` is better when it is lower.

        The default is the loss of `batch_gradient` on all the rows. Slow scores may take a keyword
        ``seconds``, the time that they may use, and leave out those that would take longer.

        Parameters
        ----------
        params : array, or nested dicts, lists and tuples of arrays
        data : tuple of arrays of shape (rows, ...)
        """
        result = self.batch_gradient(params, data, None, 0)
        loss = checked_gradient(result, _tree.flatten("params", params), params)[0]
        return {"loss": math.nan if loss is None else float(loss)}

    def default_batch_size(self, data: tuple[Array, ...]) -> int:
        """The rows in a batch when `psd.fit` is given no ``batch_size``.

        Parameters
        ----------
        data : tuple of arrays of shape (rows, ...)
        """
        return 100

    def default_steps(self, data: tuple[Array, ...], batch_size: int) -> int:
        """The length of a run when `psd.fit` is given neither ``epochs`` nor ``steps``.

        The default is 10 epochs, and at least 2,000 steps.

        Parameters
        ----------
        data : tuple of arrays of shape (rows, ...)
        batch_size : int
        """
        return max(10 * math.ceil(data[0].shape[0] / batch_size) if data else 0, 2000)

    def default_optimizer(
        self, params: Tree, data: tuple[Array, ...], steps: int, batch_size: int
    ) -> Any:
        """The optimizer when `psd.fit` is given none. The default is `psd.optim.Automatic`.

        Parameters
        ----------
        params : array, or nested dicts, lists and tuples of arrays
        data : tuple of arrays of shape (rows, ...)
        steps : int
            The step at which the run ends.
        batch_size : int
        """
        has_constraint = type(self).after_step is not Model.after_step and not self.state_names
        return optim.Automatic(steps, diagonal=has_constraint)

    def param_shapes(self) -> dict[str, tuple[int, ...]] | None:
        """The name and shape of every parameter, or None if the model takes any."""
        return None

    def check_params(self, params: Any) -> Tree:
        """The parameters as the other methods take them, or an error that says what is wrong.

        They are finite floats in one place. With `param_shapes` they are a dict of one dtype.

        Parameters
        ----------
        params : array, or nested dicts, lists and tuples of arrays
        """
        if (shapes := self.param_shapes()) is None:
            return _tree.unflatten(params, finite_leaves(params))
        return with_shapes(params, shapes)

    def check_data(self, data: tuple[Any, ...]) -> tuple[Array, ...]:
        """The arrays from which batches are cut, or an error that says what is wrong.

        The default takes any arrays and copies none: NaN might mark a missing value.

        Parameters
        ----------
        data : tuple of arrays of shape (rows, ...)
        """
        return tuple(_checks.rows(f"data[{i}]", array) for i, array in enumerate(data))

    def split_gradient(
        self, params: Tree, share: Share, carry: Tree, key: int
    ) -> tuple[Array | None, Tree, Tree]:
        """`batch_gradient` on MPI ranks. Each does a share of the work, and all get the result.

        By default each rank takes its own rows. Only the model knows how to split a carry, so
        unless it overrides this method, a model with a carry takes the whole batch on every rank.

        Parameters
        ----------
        params, carry, key
            As for `batch_gradient`, and the same on all ranks.
        share : Share
            This rank's part of the batch.
        """
        if carry is None:
            leaves, own = _tree.flatten("params", params), share.of(share.rows)
            # The order of a dict may differ between processes.
            names = sorted(leaves)
            zero, loss, next_carry = zeros_like(leaves[names[0]], ()), None, None
            grads: Leaves = {}
            if own:
                own_key = key_from_row(key, own.start)
                result = self.batch_gradient(params, share.take(own), None, own_key)
                loss, grads, next_carry = checked_gradient(result, leaves, params)
            loss, has_carry, *sums = share.sum(
                [loss, None if next_carry is None else zero, *map(grads.get, names)],
                [zero, zero, *map(leaves.get, names)],
                weight=len(own) / share.rows,
            )
            if has_carry is None:
                return loss, _tree.unflatten(params, dict(zip(names, sums, strict=True))), None
        return self.batch_gradient(params, share.take(range(share.rows)), carry, key)


def checked_gradient(result: Any, params: Leaves, tree: Tree) -> tuple[Array | None, Leaves, Tree]:
    """What `Model.batch_gradient` returned, with the gradients by name and without the Nones."""
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise TypeError("batch_gradient must return three things: (loss, grads, carry)")
    loss, grads, carry = result
    if loss is not None and (loss := _checks.floats("the loss", loss)).shape != ():
        raise ValueError(f"the loss must be one number, not of shape {loss.shape}")
    return loss, _tree.flatten_gradients(grads, params, tree), carry


def with_shapes(params: Any, shapes: dict[str, tuple[int, ...]]) -> Leaves:
    """Finite parameters of these names and shapes, in one dtype and one place."""
    is_sound = type(params) is dict and params and _kernels.are_finite_floats([*params.values()])
    if is_sound and {name: x.shape for name, x in params.items()} == shapes:
        return dict(params)
    leaves = finite_leaves(params)
    _tree.require_shapes("params", leaves, shapes)
    if len({leaf.dtype for leaf in leaves.values()}) == 1:
        return leaves
    dtype = namespace(next(iter(leaves.values()))).result_type(*leaves.values())
    return {name: cast(leaf, dtype) for name, leaf in leaves.items()}


def finite_leaves(params: Any) -> Leaves:
    """Parameters by name, all finite and in one place."""
    leaves = _tree.flatten("params", params)
    _tree.require_one_place(leaves)
    for name, leaf in leaves.items():
        if not math.isfinite(peak := _kernels.largest_magnitude(leaf)):
            _checks.require_finite(f"params[{name!r}]", peak)
    return leaves
