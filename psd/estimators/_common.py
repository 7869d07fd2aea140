"""What the estimators share: parameters that are "auto", and fits that fail without harm."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from sklearn.utils._param_validation import StrOptions


def is_auto(value: Any) -> bool:
    """Whether a parameter leaves the choice to the estimator."""
    return isinstance(value, str) and value == "auto"


def with_options(constraints: dict[str, Any], **options: str) -> dict[str, Any]:
    """scikit-learn's table of valid parameters, with one more string allowed for some of them."""
    more = {name: [*constraints[name], StrOptions({value})] for name, value in options.items()}
    return constraints | more


@contextlib.contextmanager
def auto_replaced(estimator: Any, defaults: Mapping[str, Any]) -> Iterator[None]:
    """Let scikit-learn's code, which reads the attributes, see its own defaults for "auto"."""
    names = [name for name in defaults if is_auto(getattr(estimator, name))]
    vars(estimator).update({name: defaults[name] for name in names})
    try:
        yield
    finally:
        vars(estimator).update(dict.fromkeys(names, "auto"))


@contextlib.contextmanager
def undone_on_error(estimator: Any) -> Iterator[None]:
    """Keep the last fit if this one fails. Attributes must be replaced, never written into."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise
