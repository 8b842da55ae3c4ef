// Softmax's exponential and its running totals. `Attention` in ops.h states the arithmetic.
#pragma once

#include "common/numbers.cuh"

namespace orbitquant::gpu {

// Spelled out, because no CPU could reproduce the last bits of the GPU's own instruction.
__device__ inline float exp2_by_series(float x) {
  const float floored = max_keeping_nan(x, -127);
  const float rounded = floored + kExponentRounder;
  const float fraction = floored - (rounded - kExponentRounder);
  float series = fmaf(Exp2Terms::k4, fraction, Exp2Terms::k3);
  series = fmaf(series, fraction, Exp2Terms::k2);
  series = fmaf(series, fraction, Exp2Terms::k1);
  series = fmaf(series, fraction, Exp2Terms::k0);
  return series * __uint_as_float(__float_as_uint(rounded) << 23);
}

// Its bits, for whole numbers.
__device__ inline float power_of_two(float x) {
  return __uint_as_float(__float_as_uint(fmaxf(x, -127) + kExponentRounder) << 23);
}

// The factors by which earlier sums and new ones are added.
struct alignas(8) Rescaling {
  float earlier, own;

  __device__ float add(float total, float sum) const { return fmaf(sum, own, total * earlier); }
  __device__ float4 add(float4 totals, float4 sums) const {
    return {add(totals.x, sums.x), add(totals.y, sums.y), add(totals.z, sums.z), add(totals.w, sums.w)};
  }
};

// The sum of exp2(score) over some positions is mass * 2^exponent.
struct alignas(8) Denominator {
  float exponent, mass;

  __device__ static Denominator empty() { return {kLowestExponent, 0}; }

  // `step` is the unit of the other's sums of values.
  __device__ Rescaling add(Denominator other, float step = 1) {
    const float raised = fmaxf(exponent, other.exponent);
    const Rescaling rescaling{power_of_two(exponent - raised), power_of_two(other.exponent - raised)};
    exponent = raised;
    mass = rescaling.add(mass, other.mass);
    return {rescaling.earlier, step * rescaling.own};
  }

  // What a query's sums of values are multiplied by, once all its positions have been added.
  __device__ float final_factor(const Attention& op, int head) const {
    Denominator total = *this;
    float earlier = 1;
    if (op.sinks) {
      const float score = op.sinks[head] * kLog2E, own_exponent = fmaxf(ceilf(score), kLowestExponent);
      earlier = total.add({own_exponent, exp2_by_series(score - own_exponent)}).earlier;
    }
    return earlier / total.mass;
  }
};

__device__ inline float4 scaled(float4 sums, float factor) {
  return {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
}

}  // namespace orbitquant::gpu
