// RmsQuant for one row, by one block. The kernel of that name and the GEMV's prologue both run this.
#pragma once

#include "common/numbers.cuh"
#include "common/tiles.cuh"
#include "rms-quant/norms.cuh"

namespace orbitquant::gpu {

ORBITQUANT_SHARED int quantized_row_bytes(const RmsQuant& op) {
  return padded_columns(op.out.columns) * (op.quantizer == Quantizer::none ? sizeof(float) : sizeof(int8_t));
}

// LayerNorm and the codebook quantizer add in float64. A GEMV leaves them out: it has no registers
// to spare, and most GPUs are too slow at float64 to repeat that work in every block.
inline bool needs_float64(const RmsQuant& op) { return op.norm == Norm::layer || op.quantizer == Quantizer::codebook; }

template <bool kHasFloat64>
class RowQuantizer {
 public:
  __device__ RowQuantizer(const RmsQuant& op, RowBuffer z, BlockReducer& reducer)
      : op_(op), z_(z), reducer_(reducer), width_(op.out.columns) {}

  // Writes the row's values and returns its scale. Holds the dependency wait; ends with a barrier.
  __device__ float operator()(int row, void* values) const {
    lay_out_multipliers();
    wait_for_previous_kernel();
    const float* x = op_.x[row];
    const float squares = mix_in(x);
    float scale;
    if (kHasFloat64 && op_.quantizer == Quantizer::codebook) {
      scale = to_codebook(x, static_cast<int8_t*>(values));
    } else {
      z_.rotate(op_.mixing.block);
      float rho = 1;
      if (op_.norm == Norm::rms) rho = inverse_deviation(reducer_.reduce(squares, Add{}) / width_, op_.eps);
      scale = rho * (op_.quantizer == Quantizer::absmax ? to_absmax(static_cast<int8_t*>(values))
                                                        : to_floats(static_cast<float*>(values)));
    }
    __syncthreads();
    return scale;
  }

 private:
  // Inverting the permutation needs only constants, so it hides behind the previous kernel. It
  // leaves one coalesced read of x for after the wait, where a gather would need two round trips.
  __device__ void lay_out_multipliers() const {
#pragma unroll 4
    for (int j = thread_index(); j < width_; j += kRowThreads) {
      z_[j] = __ldg(op_.mixing.multiplier + j);
      z_.destination(__ldg(op_.mixing.order + j)) = j;
    }
    __syncthreads();
  }

  // Completes z, and returns this thread's share of the sum of x^2.
  __device__ float mix_in(const float* x) const {
    constexpr int kBatch = 4;  // Loads in flight. The compiler would not move them past the stores to z.
    const bool centers = kHasFloat64 && op_.norm == Norm::layer;
    const Standardizer standardize = centers ? layer_norm(x, width_, op_.eps, reducer_) : Standardizer{};
    float squares = 0;
    for (int first = thread_index(); first < width_; first += kBatch * kRowThreads) {
      float inputs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) inputs[i] = first + i * kRowThreads < width_ ? x[first + i * kRowThreads] : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kRowThreads >= width_) break;
        const int j = z_.destination(first + i * kRowThreads);
        const float scaled = standardize(inputs[i]) * z_[j];
        z_[j] = op_.mixing.shift ? scaled + op_.mixing.shift[j] : scaled;
        squares = fmaf(inputs[i], inputs[i], squares);
      }
    }
    return squares;
  }

  template <typename Value, typename Convert>
  __device__ void store(Value* values, Convert convert) const {
#pragma unroll 2
    for (int j = thread_index(); j < padded_columns(width_); j += kRowThreads) {
      values[j] = j < width_ ? convert(z_[j]) : Value{0};
    }
  }

  __device__ uint32_t peak_bits() const {
    uint32_t peak = 0;
#pragma unroll 4
    for (int j = thread_index(); j < width_; j += kRowThreads) peak = max(peak, magnitude_bits(z_[j]));
    return reducer_.reduce(peak, Max{});
  }

  __device__ float to_floats(float* values) const {
    store(values, [&](float v) { return v * op_.mixing.block_scale; });
    return 1;
  }

  __device__ float to_absmax(int8_t* values) const {
    const AbsmaxGrid grid(peak_bits());
    store(values, [&](float v) { return grid.level(v); });
    return grid.scale() * op_.mixing.block_scale;
  }

  __device__ float to_codebook(const float* x, int8_t* values) const {
    float rho = 1;
    if (op_.norm == Norm::rms) {
      const double squares = precise_sum(width_, reducer_, [&](int i) { return square(x[i]); });
      rho = inverse_deviation(squares / width_, op_.eps);
    }
    __syncthreads();
    const float length = float(sqrt(precise_sum(width_, reducer_, [&](int j) { return square(z_[j]); })));
    const float divisor = length + op_.quantizer_eps / rho;
#pragma unroll 1
    for (int j = thread_index(); j < width_; j += kRowThreads) z_[j] /= divisor;
    z_.rotate(op_.mixing.block);
    store(values, [&](float v) {
      int below = 0;
      for (int half = op_.level_count / 2; half > 0; half /= 2) {
        if (op_.boundaries[below + half - 1] < v * op_.mixing.block_scale) below += half;
      }
      return op_.levels[below];
    });
    return length * rho * op_.level_scale;
  }

  const RmsQuant& op_;
  RowBuffer z_;
  BlockReducer& reducer_;
  int width_;
};

}  // namespace orbitquant::gpu
