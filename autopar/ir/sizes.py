"""Arithmetic on sizes that may be symbolic. An answer about symbolic sizes holds for every value of the symbols."""

import math
from functools import cache

import sympy

from autopar.ir.layout import Size


def plain(size: Size) -> Size:
    """A constant as an int, and an expression in one canonical form."""
    return size if isinstance(size, int) else _canonical(size)


@cache
def _canonical(size: sympy.Expr) -> Size:
    return int(size) if size.is_Integer else sympy.expand(size)


def divide(size: Size, divisor: Size) -> Size | None:
    """The quotient, if it is always an integer."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    return _divide(size, divisor)


@cache
def _divide(size: Size, divisor: Size) -> Size | None:
    quotient = sympy.cancel(sympy.sympify(size) / divisor)
    return plain(quotient) if sympy.denom(sympy.together(quotient)) == 1 else None


def common(first: Size, second: Size) -> Size:
    """The greatest common divisor."""
    if isinstance(first, int) and isinstance(second, int):
        return math.gcd(first, second)
    return plain(sympy.gcd(first, second))
