"""Functions of a vector. The float32 ones are accurate to a few units in the last place."""

import math
from collections.abc import Callable, Sequence

from ticktrim.engine.kernels.simd import DOUBLES, FLOATS, WORDS, Value

_ROUNDER = 1.5 * 2**23  # adding this leaves a float32's nearest integer in its low bits
_LN2_HIGH = 355 / 512  # ln 2 in so few bits that its multiples are exact
_EXPONENT_BIAS = 127
_MANTISSA_BITS = 23
_TANH_SATURATES = 10.0  # from here on, tanh rounds to 1
_GELU_SATURATES = 6.0  # from here on, GELU is within 1e-8 of ReLU
# log Φ(−a) as a polynomial in a, fitted up to there for the least greatest error in GELU.
_LOG_NORMAL_TAIL = (-math.log(2), -0.79790515, -0.31813447, -0.036845021, 0.0054913562, -0.00050106518, 1.9394778e-05)

MOST_PARAMETERS = 3  # of a function in `ELEMENTWISE`


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Σ coefficients[k] × xᵏ."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _polynomial_by_pairs(x: Value, coefficients: Sequence[float]) -> Value:
    """The same by Estrin's scheme, in which fewer steps wait for one another."""
    terms = [x.like(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [high.times_plus(x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms = pairs + terms[2 * len(pairs) :]
        x = x * x
    return terms[0]


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """(2ⁿ, p) with eˣ = 2ⁿ × (1 + p), for x from −88, where 2ⁿ is 0, to 89, where it is infinite."""
    # n = round(x / ln 2). The low bits of `shifted` hold it with the bias, which is the exponent field of 2ⁿ.
    shifted = x.times_plus(1 / math.log(2), _ROUNDER + _EXPONENT_BIAS)
    n = shifted - (_ROUNDER + _EXPONENT_BIAS)
    power = (shifted.convert("bitcast", WORDS) << _MANTISSA_BITS).convert("bitcast", FLOATS)
    # r = x − n × ln 2, in two steps so as to lose no digits.
    r = n.times_plus(_LN2_HIGH - math.log(2), n.times_plus(-_LN2_HIGH, x))
    # p = eʳ − 1 = r + r² × (1/2! + r/3! + ... + r⁵/7!)
    higher_terms = _polynomial(r, [1 / math.factorial(k) for k in range(2, 8)])
    return power, (r * r).times_plus(higher_terms, r)


def exp(x: Value) -> Value:
    if x.type == DOUBLES:
        return x.apply("exp")
    power, part = _exp_parts(x.at_least(-88.0).at_most(89.0))
    return power * (part + 1.0)


def exp_below_one(x: Value) -> Value:
    """`exp` for x <= 0, in fewer steps. It loses digits only where the result is too small to matter beside 1."""
    if x.type == DOUBLES:
        return exp(x)
    x = x.at_least(-88.0)
    shifted = x.times_plus(1 / math.log(2), _ROUNDER + _EXPONENT_BIAS)
    power = (shifted.convert("bitcast", WORDS) << _MANTISSA_BITS).convert("bitcast", FLOATS)
    r = (shifted - (_ROUNDER + _EXPONENT_BIAS)).times_plus(-math.log(2), x)
    return power * _polynomial_by_pairs(r, [1 / math.factorial(k) for k in range(7)])


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(0.0 - x) + 1.0)


def tanh(x: Value) -> Value:
    if x.type == DOUBLES:
        return x.apply("tanh")
    # tanh x = m / (m + 2), with m = e²ˣ − 1 = 2ⁿ × p + (2ⁿ − 1). In that form small values keep their digits.
    power, part = _exp_parts((x + x).at_least(-2 * _TANH_SATURATES).at_most(2 * _TANH_SATURATES))
    m = power.times_plus(part, power - 1.0)
    return m / (m + 2.0)


def erf(x: Value) -> Value:
    """Abramowitz and Stegun's formula 7.1.26, whose absolute error is below 1.5e-7."""
    t = 1.0 / x.apply("fabs").times_plus(0.3275911, 1.0)
    tail = t * _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return (1.0 - tail * exp(0.0 - x * x)).apply("copysign", x)


def _gelu(x: Value) -> Value:
    """x × Φ(x) = max(x, 0) − |x| × Φ(−|x|), which needs no division."""
    size = x.apply("fabs").at_most(_GELU_SATURATES)
    return x.at_least(0.0) - size * exp_below_one(_polynomial_by_pairs(size, _LOG_NORMAL_TAIL))


def _gelu_tanh(x: Value) -> Value:
    """x/2 × (1 + tanh u) = x × sigmoid(2u), for u = √(2/π) × (x + 0.044715 x³)."""
    return x * sigmoid(x * (x * x).times_plus(0.044715, 1.0) * math.sqrt(8 / math.pi))


def _as_number(holds: Value, like: Value) -> Value:
    """1 where a comparison holds, and 0 elsewhere."""
    return holds.where(like.like(1.0), 0.0)


# Each takes a vector and `MOST_PARAMETERS` numbers, of which it uses the first few or none.
ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "relu": lambda x, *_: x.at_least(0.0),
    "leaky_relu": lambda x, slope, *_: (x < 0.0).where(x * slope, x),
    "elu": lambda x, scale, *_: (x < 0.0).where((exp(x) - 1.0) * scale, x),
    "clip": lambda x, floor, ceiling, *_: x.at_least(floor).at_most(ceiling),
    "tanh": lambda x, *_: tanh(x),
    "sigmoid": lambda x, *_: sigmoid(x),
    "gelu": lambda x, *_: _gelu(x),
    "gelu_tanh": lambda x, *_: _gelu_tanh(x),
    "erf": lambda x, *_: erf(x),
    "softplus": lambda x, *_: x.at_least(0.0) + (exp(0.0 - x.apply("fabs")) + 1.0).apply("log"),
    "exp": lambda x, *_: exp(x),
    "log": lambda x, *_: x.apply("log"),
    "sqrt": lambda x, *_: x.apply("sqrt"),
    "abs": lambda x, *_: x.apply("fabs"),
    "sign": lambda x, *_: (x > 0.0).where(1.0, (x < 0.0).where(-1.0, x)),
    "reciprocal": lambda x, *_: 1.0 / x,
    "is_nan": lambda x, *_: _as_number(x.differs(x), x),
    "trunc": lambda x, *_: x.apply("trunc"),
    "floor": lambda x, *_: x.apply("floor"),
    "ceil": lambda x, *_: x.apply("ceil"),
    "rint": lambda x, *_: x.apply("rint"),
    "round": lambda x, scale, low, high, *_: (x / scale).at_least(low).at_most(high).apply("rint") * scale,
}

PAIRWISE: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "less": lambda a, b: _as_number(a < b, a),
    "less_or_equal": lambda a, b: _as_number(a <= b, a),
    "equal": lambda a, b: _as_number(a.equals(b), a),
    # A NaN on either side must stay one, and only a NaN differs from itself.
    "min": lambda a, b: b.differs(b).where(b, a.at_most(b)),
    "max": lambda a, b: b.differs(b).where(b, a.at_least(b)),
}
