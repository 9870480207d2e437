"""Checks of parameters, with errors that name the parameter and its value."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_option(name: str, value: Any, *options: Any) -> None:
    if not (isinstance(value, str | bool | np.bool_ | None) and value in options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def check_count(name: str, value: Any, minimum: int = 1, *, also: tuple = ()) -> None:
    if not (isinstance(value, Integral) and int(value) >= minimum):
        _refuse_unless_among(name, value, f"an integer of at least {minimum}", also)


def check_number(
    name: str, value: Any, *, zero: bool = False, below: float = math.inf, also: tuple = ()
) -> None:
    """Require a number above zero (or from ``zero``) and ``below`` a limit."""
    if not (isinstance(value, Real) and (0 < float(value) < below or (zero and value == 0))):
        wanted = "a number of at least 0" if zero else "a number above 0"
        limit = "" if below == math.inf else f" and below {below}"
        _refuse_unless_among(name, value, wanted + limit, also)


def _refuse_unless_among(name: str, value: Any, wanted: str, also: tuple) -> None:
    if not (isinstance(value, str | None) and value in also):
        raise ValueError(
            f"{name} must be {' or '.join([wanted, *map(repr, also)])}; got {value!r}."
        )
