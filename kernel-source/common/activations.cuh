// The activation functions, spelled out in IEEE additions, multiplications and fused multiply-adds.
//
// kernels/triton_activations.py has the same operations in the same order, so that a prompt gets a decode step's bits.
// CUDA's and Triton's own exp, erf and division differ in their last bits. The polynomials are minimax fits.
#pragma once

#include "common/numbers.cuh"

namespace orbitquant::gpu {

// exp(-a) for a >= 0, as power * (1 + fraction), where the power is one of two. It is 0 beyond a = 87.
struct Decay {
  float power, fraction;

  __device__ explicit Decay(float a) {
    constexpr float kRounder = 12582912;  // Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits.
    const bool vanishes = a > 87;
    const float rounded = fmaf(a, -1.442695f, kRounder);
    const float exponent = rounded - kRounder;
    // The logarithm of 2 comes in two parts, of which the first has an exact product.
    const float rest = fmaf(exponent, 2.1219444e-4f, fmaf(exponent, -0.693359375f, a * -1));
    float series = fmaf(rest, 0.0013946486f, 0.008366606f);
    series = fmaf(rest, series, 0.04166628f);
    series = fmaf(rest, series, 0.16666543f);
    series = fmaf(rest, series, 0.5f);
    power = vanishes ? 0 : __uint_as_float((__float_as_uint(rounded) << 23) + 0x3F800000);
    fraction = vanishes ? 0 : fmaf(rest * rest, series, rest);
  }

  __device__ float value() const { return fmaf(power, fraction, power); }

  // 1 - exp(-a), which keeps its relative precision near a = 0.
  __device__ float complement() const { return fmaf(power * -1, fraction, 1 - power); }
};

// 1 / (1 + x) for x from 0 to 1. Each of Newton's steps squares the first estimate's error of 1%.
__device__ inline float reciprocal_of_one_plus(float x) {
  const float negated_divisor = -1 - x;
  float estimate = fmaf(x, fmaf(x, 0.32323587f, -0.8080909f), 0.98990333f);
  estimate = fmaf(estimate, fmaf(negated_divisor, estimate, 1), estimate);
  return fmaf(estimate, fmaf(negated_divisor, estimate, 1), estimate);
}

__device__ inline float sigmoid(float y) {
  const float decay = Decay(fabsf(y)).value();
  return reciprocal_of_one_plus(decay) * (y < 0 ? decay : 1);
}

// The standard normal distribution function. The polynomial is minus the logarithm of its tail, up to 6.
__device__ inline float normal_cdf(float y) {
  const float a = fabsf(y);
  float exponent = fmaf(a, 9.571681e-7f, -1.5809423e-5f);
  exponent = fmaf(a, exponent, 7.807438e-5f);
  exponent = fmaf(a, exponent, 2.0783677e-4f);
  exponent = fmaf(a, exponent, -0.005028747f);
  exponent = fmaf(a, exponent, 0.036468785f);
  exponent = fmaf(a, exponent, 0.31827542f);
  exponent = fmaf(a, exponent, 0.79788786f);
  exponent = fmaf(a, exponent, 0.6931471f);
  const float tail = Decay(exponent).value();  // The polynomial goes on rising beyond 6.
  return y < 0 ? tail : 1 - tail;
}

// Each activation is y times a gate. For gelu_tanh, (1 + tanh u) / 2 is sigmoid 2u.
__device__ inline float activate(Activation activation, float y) {
  if (activation == Activation::none) return y;
  if (activation == Activation::gelu) return y * normal_cdf(y);
  return y * sigmoid(activation == Activation::silu ? y : y * fmaf(y * y, 0.07135481f, 1.5957692f));
}

// Comparisons are false for NaN, which therefore passes through.
__device__ inline float apply_gate(ClampedGate clamp, float gate, float partner) {
  gate = gate > clamp.limit ? clamp.limit : gate;
  partner = partner > clamp.limit ? clamp.limit : partner < -clamp.limit ? -clamp.limit : partner;
  return gate * sigmoid(gate * clamp.alpha) * (partner + 1);
}

// cap * tanh(y / cap), or y if the cap is 0.
__device__ inline float soft_cap(float y, float cap) {
  if (cap <= 0) return y;
  const Decay decay(fabsf(y) * (2 / cap));
  return decay.complement() * reciprocal_of_one_plus(decay.value()) * (y < 0 ? -cap : cap);
}

}  // namespace orbitquant::gpu
