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
      const Summary total = summarize(squares);
      const float rho = op_.norm == Norm::rms ? inverse_deviation(total.squares / width_, op_.eps) : 1;
      scale = rho * (op_.quantizer == Quantizer::absmax ? to_absmax(total.peak_bits, static_cast<uint32_t*>(values))
                                                        : to_floats(static_cast<float*>(values)));
    }
    __syncthreads();
    return scale;
  }

 private:
  struct Summary {
    float squares;
    uint32_t peak_bits;
  };

  // Inverting the permutation needs only constants, so it hides behind the previous kernel. It
  // leaves one coalesced read of x for after the wait, where a gather would need two round trips.
  __device__ void lay_out_multipliers() const {
#pragma unroll 4
    for (int j = thread_index(); j < width_; j += kRowThreads) {
      z_[j] = __ldg(op_.mixing.multiplier + j);
      z_.destination(__ldg(op_.mixing.order + j)) = RowBuffer::place(j);
    }
    if (const int j = width_ + thread_index(); j < padded_columns(width_)) {
      z_[j] = 0, z_.destination(j) = RowBuffer::place(j);
    }
    __syncthreads();
  }

  // Channels 4 * quad to 4 * quad + 3, with zeros past the last.
  __device__ float4 read_inputs(const float* x, int quad) const {
    const int left = width_ - 4 * quad;
    if (left >= 4 && reinterpret_cast<uintptr_t>(x) % 16 == 0) return reinterpret_cast<const float4*>(x)[quad];
    const auto read = [&](int i) { return i < left ? x[4 * quad + i] : 0; };
    return {read(0), read(1), read(2), read(3)};
  }

  // Completes z, and returns this thread's share of the sum of x^2.
  __device__ float mix_in(const float* x) const {
    constexpr int kBatch = 4;  // Loads in flight. The compiler would not move them past the stores to z.
    const bool centers = kHasFloat64 && op_.norm == Norm::layer;
    const Standardizer standardize = centers ? layer_norm(x, width_, op_.eps, reducer_) : Standardizer{};
    float squares = 0;
#pragma unroll 1
    for (int first = thread_index(); 4 * first < width_; first += kBatch * kRowThreads) {
      float4 inputs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) inputs[i] = read_inputs(x, first + i * kRowThreads);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (4 * (first + i * kRowThreads) >= width_) break;
        const auto [a, b, c, d] = inputs[i];
        squares = fmaf(d, d, fmaf(c, c, fmaf(b, b, fmaf(a, a, squares))));
        z_.scale_channels(first + i * kRowThreads, {standardize(a), standardize(b), standardize(c), standardize(d)});
      }
    }
    if (centers && op_.mixing.shift) {
      __syncthreads();
      for (int j = thread_index(); j < width_; j += kRowThreads) z_[j] += op_.mixing.shift[j];
    }
    return squares;
  }

  // Both of the row's totals, for the price of one reduction.
  __device__ Summary summarize(float own_squares) const {
    uint32_t peak = 0;
#pragma unroll 2
    for (int quad = thread_index(); quad < padded_columns(width_) / 4; quad += kRowThreads) {
      const float4 v = z_.read_quad(quad);
      peak = max(peak, max(magnitude_bits(v.x), magnitude_bits(v.y)));
      peak = max(peak, max(magnitude_bits(v.z), magnitude_bits(v.w)));
    }
    const auto pack = [](float squares, uint32_t peak) { return uint64_t{peak} << 32 | __float_as_uint(squares); };
    const auto unpack = [](uint64_t both) { return Summary{__uint_as_float(uint32_t(both)), uint32_t(both >> 32)}; };
    return unpack(reducer_.reduce(pack(own_squares, peak), [&](uint64_t left, uint64_t right) {
      const Summary a = unpack(left), b = unpack(right);
      return pack(a.squares + b.squares, max(a.peak_bits, b.peak_bits));
    }));
  }

  template <typename Value, typename Convert>
  __device__ void store(Value* values, Convert convert) const {
#pragma unroll 2
    for (int j = thread_index(); j < padded_columns(width_); j += kRowThreads) {
      values[j] = j < width_ ? convert(z_[j]) : Value{0};
    }
  }

  __device__ float to_floats(float* values) const {
    store(values, [&](float v) { return v * op_.mixing.block_scale; });
    return 1;
  }

  __device__ float to_absmax(uint32_t peak_bits, uint32_t* words) const {
    const AbsmaxGrid grid(peak_bits);
    const auto pair = [&](float a, float b) { return permute_bytes(grid.level(a), grid.level(b), 0x0040); };
#pragma unroll 2
    for (int quad = thread_index(); quad < padded_columns(width_) / 4; quad += kRowThreads) {
      const float4 v = z_.read_quad(quad);
      const int twist = RowBuffer::twist(quad);  // The pairs are bytes 0, 1 and 4, 5.
      words[quad] = permute_bytes(pair(v.x, v.y), pair(v.z, v.w), 0x5410 ^ 0x1111 * (twist % 2 + twist / 2 * 4));
    }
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
