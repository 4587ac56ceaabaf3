"""PyTorch's functions in terms of the primitives. The arguments of each have one dtype already.

The forms are chosen so that their derivatives are PyTorch's too, at corners as elsewhere.
"""

import math

import torch

from attnkern.mods.ir.builder import Operand, Value


def exp(x: Value) -> Value:
    return x.apply("exp")


def log(x: Value) -> Value:
    return x.apply("log")


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def floor(x: Value) -> Value:
    return x.apply("floor")


def ceil(x: Value) -> Value:
    return -floor(-x)


def trunc(x: Value) -> Value:
    return (x < 0).where(ceil(x), floor(x))


def round_to_even(x: Value) -> Value:
    below = floor(x)
    is_odd = (floor(below * 0.5) * 2).ne(below)
    return ((x - below > 0.5) | ((x - below).eq(0.5) & is_odd)).where(below + 1, below)


def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def at_least(x: Value, low: Operand) -> Value:
    """Unlike `max`, it gives all of the gradient to `x` where the two are equal."""
    return (x < low).where(low, x) if x.dtype.is_floating_point else x.apply("max", low)


def at_most(x: Value, high: Operand) -> Value:
    return (x > high).where(high, x) if x.dtype.is_floating_point else x.apply("min", high)


def above(x: Value, low: Operand) -> Value:
    """Unlike `at_least`, it gives none of the gradient to `x` where the two are equal."""
    return (x <= low).where(low, x) if x.dtype.is_floating_point else x.apply("max", low)


def below(x: Value, high: Operand) -> Value:
    return (x >= high).where(high, x) if x.dtype.is_floating_point else x.apply("min", high)


def floor_divide(a: Value, b: Value) -> Value:
    return floor(_exact(a) / _exact(b)).to(a.dtype) if a.dtype.is_floating_point else a.apply("floordiv", b)


def trunc_divide(a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point:
        return trunc(a / b)
    quotient = abs(a).apply("floordiv", abs(b) if b.number is None else abs(b.number))
    return ((a < 0) ^ (b < 0)).where(-quotient, quotient)


def remainder(a: Value, b: Value) -> Value:
    if not a.dtype.is_floating_point:
        return a.apply("mod", b)
    return (_exact(a) - floor(_exact(a) / _exact(b)) * _exact(b)).to(a.dtype)


def fmod(a: Value, b: Value) -> Value:
    return (_exact(a) - trunc_divide(_exact(a), _exact(b)) * _exact(b)).to(a.dtype)


def _exact(x: Value) -> Value:
    """A float32 quotient that rounds up to a whole number would be off by one."""
    return x.to(torch.float64) if x.dtype.is_floating_point else x


def shift_left(x: Value, count: Value) -> Value:
    safe, is_inside = _shift_count(count)
    return is_inside.where(x.apply("shl", safe), 0)


def shift_right(x: Value, count: Value) -> Value:
    return x.apply("shr", _shift_count(count)[0])


def _shift_count(count: Value) -> tuple[Value, Value]:
    most = 8 * count.dtype.itemsize - 1
    if count.number is None:
        is_inside = (count >= 0) & (count <= most)
    else:
        is_inside = count.builder.const(0 <= count.number <= most, torch.bool)
    return is_inside.where(count, most), is_inside


def power(x: Value, y: Value) -> Value:
    if not x.dtype.is_floating_point:
        return _integer_power(x, y)
    if y.number is not None and abs(y.number) <= 16 and (2 * y.number) % 1 == 0:
        # From 1.5 up the slope at 0 is 0, which the product rule would make of 0 and infinity.
        root = x.eq(0).where(0, sqrt(x)) if y.number > 1 else sqrt(x)
        size = _repeated(x, int(abs(y.number))) * (root if y.number % 1 else 1)
        return size if y.number >= 0 else 1 / size
    if x.number is not None and x.number > 0:
        return (y * math.log2(x.number)).apply("exp2")
    size = (y * x.eq(0).where(1, abs(x)).apply("log2")).apply("exp2")
    of_negative = floor(y).ne(y).where(math.nan, (floor(y * 0.5) * 2).ne(y).where(-size, size))
    of_zero = y.eq(1).where(x, (y < 0).where(math.inf, y.eq(0).to(x.dtype)))
    return x.eq(0).where(of_zero, (x < 0).where(of_negative, size))


def _repeated(x: Value, times: int) -> Value:
    if times <= 1:
        return x if times else x.like(1)
    return _repeated(x * x, times // 2) * (x if times % 2 else 1)


def _integer_power(x: Value, y: Value) -> Value:
    if y.number is not None and y.number >= 0:
        return _repeated(x, int(y.number))
    if x.number == 2:
        return shift_left(x.like(1), y)
    # Six bits of the exponent overflow every base but 0, 1 and -1.
    result, square = x.like(1), x
    for bit in range(6):
        result, square = (y & (1 << bit)).ne(0).where(result * square, result), square * square
    return (((y < 0) & abs(x).ne(1)) | ((y > 0) & x.eq(0))).where(0, result)


def log1p(x: Value) -> Value:
    """The second term gives back what the sum rounded away."""
    total = x + 1
    return log(total) + ((total > 0) & (total < math.inf)).where(((x - (total - 1)) / total).apply("detach"), 0)


def expm1(x: Value) -> Value:
    half = (x * 0.5).apply("tanh")
    return (abs(x) < 1).where(half * 2 / (1 - half), exp(x) - 1)


def sinh(x: Value) -> Value:
    return (expm1(x) - expm1(-x)) * 0.5


def cosh(x: Value) -> Value:
    return (exp(x) + exp(-x)) * 0.5


def asinh(x: Value) -> Value:
    size = _size(x)
    return _signed(log1p(size + size * size / (sqrt(size * size + 1) + 1)), x)


def atan(x: Value) -> Value:
    """Halving the angle twice leaves a tangent below 0.2, whose series gains 4.6 bits a term."""
    size = _size(x)
    tangent = (size > 1).where(1 / size, size)
    for _ in range(2):
        tangent = tangent / (sqrt(tangent * tangent + 1) + 1)
    series = x.like(0)
    for term in reversed(range(12 if x.dtype == torch.float64 else 6)):
        series = series * (tangent * tangent) + 4 * (-1) ** term / (2 * term + 1)
    angle = series * tangent
    return _signed((size > 1).where(math.pi / 2 - angle, angle), x)


def atan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    flat = atan(y / x.eq(0).where(1, x)) + (x < 0).where(_signed(y.like(math.pi), y), 0)
    return is_steep.where(_signed(y.like(math.pi / 2), y) - atan(x / y), flat)


def asin(x: Value) -> Value:
    return atan(x / (sqrt((1 - x) * (x + 1)) + 1)) * 2


def acos(x: Value) -> Value:
    return atan(sqrt((1 - x) / (x + 1))) * 2


def sigmoid(x: Value) -> Value:
    small = exp(-_size(x))
    return (x < 0).where(small, 1) / (small + 1)


def softplus(x: Value) -> Value:
    return at_least(x, 0) + log1p(exp(-_size(x)))


def logaddexp(a: Value, b: Value) -> Value:
    return (a.eq(b) & abs(a).eq(math.inf)).where(a, a.apply("max", b) + log1p(exp(-abs(a - b))))


def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


def _size(x: Value) -> Value:
    """Unlike `abs`, it has a slope of 1 at 0."""
    return _signed(x, x)


def _signed(size: Value, by: Value) -> Value:
    return (by < 0).where(-size, size)
