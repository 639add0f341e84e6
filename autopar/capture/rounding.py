"""Spells a length that is padded or cropped to whole chunks as a multiple of the chunk.

    n + (8 - n % 8) % 8     ->      8 * ((n + 7) // 8)

In the first form nothing shows that 8 divides it. A reshape into chunks then gives sizes that no later op can compare,
and the trace fills with guards that hold for few lengths.
"""

from typing import Any

import sympy

from autopar.torch_private import FloorDiv, Mod, PythonMod

_REMAINDERS = (Mod, PythonMod)


def as_multiple(size: Any) -> Any:
    """An equal expression: a sum's remainder is spelled as a quotient if other terms then cancel."""
    for term in size.args if size.is_Add else ():
        factor, remainder = term.as_coeff_Mul()
        if isinstance(remainder, _REMAINDERS) and (chunk := remainder.args[1]).is_Integer and chunk > 0:
            n = _congruent(remainder, chunk)
            n += n.as_coeff_Add()[0] % chunk - n.as_coeff_Add()[0]
            quotient = -FloorDiv(chunk - 1 - n, chunk) if n.could_extract_minus_sign() else FloorDiv(n, chunk)
            spelled = size - term + factor * n - factor * chunk * quotient
            if len(sympy.Add.make_args(spelled)) < len(size.args):
                return spelled
    return size


def _congruent(size: Any, chunk: Any) -> Any:
    """An expression with the same remainder by `chunk`, in which none is taken."""
    if isinstance(size, _REMAINDERS) and size.args[1] == chunk:
        return _congruent(size.args[0], chunk)
    if (size.is_Add or size.is_Mul) and all(part.is_integer for part in size.args):
        return size.func(*[_congruent(part, chunk) for part in size.args])
    return size
