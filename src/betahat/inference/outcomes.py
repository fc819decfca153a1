"""What a test returns."""

import math
from typing import Any, NamedTuple

from betahat.inference.distributions import f_tail
from betahat.support.markup.records import readable

EXACT_FIT = "The fit seems exact or has no residual degrees of freedom, so there is no error to judge by."


@readable
class Result(NamedTuple):
    """A test. `df` is a pair for F, one number for t and χ², and None where there is none."""

    name: str
    statistic: float
    df: Any
    p: float
    #: Why it is NaN, or what else a reader must know.
    note: str = ""


def undefined(name: str, reason: str, df: Any = None) -> Result:
    return Result(name, math.nan, df, math.nan, reason)


def f_result(name: str, f: float, df: tuple[float, float], note: str = "") -> Result:
    return Result(name, float(f), df, float(f_tail(f, *df)), note)


def chi_square_result(name: str, statistic: float, df: int) -> Result:
    from scipy.special import chdtrc

    return Result(name, float(statistic), df, float(chdtrc(df, statistic)))
