"""The activation functions in Triton: the operations of kernel-source/common/activations.cuh, in the same order.

That file explains them. Triton's `/`, exp and erf are approximations of their own, so none is used here.
"""

# mypy: allow-untyped-decorators

import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]
import triton.language as tl  # type: ignore[import-untyped, import-not-found, unused-ignore]

from orbitquant.kernels.matmul import Activation

_SILU = tl.constexpr(Activation.SILU.value)
_GELU = tl.constexpr(Activation.GELU.value)
_GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def _decay_parts(a: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the power of two and the fraction for which exp(-a) = power * (1 + fraction), given a >= 0."""
    vanishes = a > 87.0
    rounded = tl.fma(a, -1.442695, _ROUNDER)
    exponent = rounded - _ROUNDER
    rest = tl.fma(exponent, 2.1219444e-4, tl.fma(exponent, -0.693359375, a * -1.0))
    series = tl.fma(rest, 0.0013946486, 0.008366606)
    series = tl.fma(rest, series, 0.04166628)
    series = tl.fma(rest, series, 0.16666543)
    series = tl.fma(rest, series, 0.5)
    power = ((rounded.to(tl.int32, bitcast=True) << 23) + 0x3F800000).to(tl.float32, bitcast=True)
    return tl.where(vanishes, 0.0, power), tl.where(vanishes, 0.0, tl.fma(rest * rest, series, rest))


@triton.jit
def _decay(a: tl.tensor) -> tl.tensor:
    power, fraction = _decay_parts(a)
    return tl.fma(power, fraction, power)


@triton.jit
def _reciprocal_of_one_plus(x: tl.tensor) -> tl.tensor:
    negated_divisor = -1.0 - x
    estimate = tl.fma(x, tl.fma(x, 0.32323587, -0.8080909), 0.98990333)
    estimate = tl.fma(estimate, tl.fma(negated_divisor, estimate, 1.0), estimate)
    return tl.fma(estimate, tl.fma(negated_divisor, estimate, 1.0), estimate)


@triton.jit
def _sigmoid(y: tl.tensor) -> tl.tensor:
    decay = _decay(tl.abs(y))
    return _reciprocal_of_one_plus(decay) * tl.where(y < 0.0, decay, 1.0)


@triton.jit
def _normal_cdf(y: tl.tensor) -> tl.tensor:
    a = tl.abs(y)
    exponent = tl.fma(a, 9.571681e-7, -1.5809423e-5)
    exponent = tl.fma(a, exponent, 7.807438e-5)
    exponent = tl.fma(a, exponent, 2.0783677e-4)
    exponent = tl.fma(a, exponent, -0.005028747)
    exponent = tl.fma(a, exponent, 0.036468785)
    exponent = tl.fma(a, exponent, 0.31827542)
    exponent = tl.fma(a, exponent, 0.79788786)
    exponent = tl.fma(a, exponent, 0.6931471)
    tail = _decay(exponent)
    return tl.where(y < 0.0, tail, 1.0 - tail)


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == _SILU:
        y *= _sigmoid(y)
    elif ACTIVATION == _GELU:
        y *= _normal_cdf(y)
    elif ACTIVATION == _GELU_TANH:
        y *= _sigmoid(y * tl.fma(y * y, 0.07135481, 1.5957692))
    return y


@triton.jit
def apply_gate(gates: tl.tensor, partners: tl.tensor, LIMIT: tl.constexpr, ALPHA: tl.constexpr) -> tl.tensor:
    """A ClampedGate. Its two numbers must be float32 values."""
    gates = tl.where(gates > LIMIT, LIMIT, gates)
    partners = tl.where(partners > LIMIT, LIMIT, tl.where(partners < -LIMIT, -LIMIT, partners))
    return gates * _sigmoid(gates * ALPHA) * (partners + 1.0)


@triton.jit
def soft_cap(y: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Returns CAP * tanh(y / CAP). The cap must be a float32 value: Python's quotient then rounds to float32's."""
    power, fraction = _decay_parts(tl.abs(y) * (2 / CAP))
    complement = tl.fma(power * -1.0, fraction, 1.0 - power)
    return complement * _reciprocal_of_one_plus(tl.fma(power, fraction, power)) * tl.where(y < 0.0, -CAP, CAP)
