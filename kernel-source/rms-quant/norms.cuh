// The statistics of a row, taken by a block of kRowThreads.
#pragma once

#include "rms-quant/row_buffer.cuh"

namespace orbitquant::gpu {

// The sum of term(i) over the row, in float64, so that its order does not show in float32.
template <typename Term>
__device__ double precise_sum(int width, BlockReducer& reducer, Term term) {
  double sum = 0;
#pragma unroll 1
  for (int i = thread_index(); i < width; i += kRowThreads) sum += term(i);
  return reducer.reduce(sum, Add{});
}

__device__ inline double square(double value) { return value * value; }
__device__ inline float inverse_deviation(float mean_square, float eps) { return 1 / sqrtf(mean_square + eps); }
__device__ inline float inverse_deviation(double mean_square, float eps) { return float(rsqrt(mean_square + eps)); }

// x -> (x - mean) * factor. The defaults change no bit.
struct Standardizer {
  float mean = 0, factor = 1;

  __device__ float operator()(float value) const { return (value - mean) * factor; }
};

__device__ inline Standardizer layer_norm(const float* x, int width, float eps, BlockReducer& reducer) {
  const double mean = precise_sum(width, reducer, [&](int i) { return double{x[i]}; }) / width;
  const double variance = precise_sum(width, reducer, [&](int i) { return square(x[i] - mean); }) / width;
  return {float(mean), inverse_deviation(variance, eps)};
}

}  // namespace orbitquant::gpu
