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

// Starts the mixing's tables on their way to L2. The whole block calls it.
__device__ inline void prefetch_mixing(const RmsQuant& op) {
  const Mixing& mixing = op.mixing;
  if (warp_index() == 0) prefetch_lines(mixing.multiplier, op.out.columns * sizeof(float));
  if (warp_index() == 1 && mixing.permutes) prefetch_lines(mixing.order, op.out.columns * sizeof(int32_t));
}

// A GEMV's prologue is not kStandsAlone. It has neither float64 nor group scales.
template <bool kStandsAlone>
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
    if (kStandsAlone && op_.quantizer == Quantizer::codebook) {
      scale = to_codebook(x, static_cast<int8_t*>(values));
    } else {
      const Summary total = summarize({squares, z_.rotate(op_.mixing.block)});
      const float rho = op_.norm == Norm::rms ? inverse_deviation(total.squares / width_, op_.eps) : 1;
      auto* words = static_cast<uint32_t*>(values);
      if (op_.quantizer == Quantizer::absmax) scale = rho * to_absmax(total.peak_bits, words);
      else if (kStandsAlone && op_.quantizer == Quantizer::absmax_groups) scale = rho * to_groups(row, words);
      else scale = rho * to_floats(static_cast<float*>(values));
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
    const Mixing& mixing = op_.mixing;
    // These loads are not pinned: a pin would also wait for the weights that a GEMV has asked for.
    if (mixing.permutes) {
#pragma unroll 4
      for (int j = thread_index(); j < width_; j += kRowThreads) {
        z_[j] = __ldg(mixing.multiplier + j);
        z_.destination(__ldg(mixing.order + j)) = RowBuffer::place(j);
      }
    } else {
#pragma unroll 4
      for (int j = thread_index(); j < width_; j += kRowThreads) z_[j] = __ldg(mixing.multiplier + j);
    }
    if (const int j = width_ + thread_index(); j < padded_columns(width_)) {
      z_[j] = 0, z_.destination(j) = RowBuffer::place(j);
    }
    __syncthreads();
  }

  // Completes z, and returns this thread's share of the sum of x^2.
  __device__ float mix_in(const float* x) const {
    const bool centers = kStandsAlone && op_.norm == Norm::layer;
    const Standardizer standardize = centers ? layer_norm(x, width_, op_.eps, reducer_) : Standardizer{};
    float squares = 0;
    const auto use = [&](int quad, float4 inputs) {
      const auto [a, b, c, d] = inputs;
      squares = fmaf(d, d, fmaf(c, c, fmaf(b, b, fmaf(a, a, squares))));
      const float4 factors{standardize(a), standardize(b), standardize(c), standardize(d)};
      if (op_.mixing.permutes) z_.scale_destinations(quad, factors);
      else z_.scale_quad(quad, factors);
    };
    if (width_ % 4 == 0 && reinterpret_cast<uintptr_t>(x) % 16 == 0) {
      for_each_in_row(width_ / 4, [&](int quad) { return reinterpret_cast<const float4*>(x)[quad]; }, use);
    } else {
      const auto read = [&](int channel) { return channel < width_ ? x[channel] : 0; };
#pragma unroll 1
      for (int quad = thread_index(); 4 * quad < width_; quad += kRowThreads) {
        use(quad, {read(4 * quad), read(4 * quad + 1), read(4 * quad + 2), read(4 * quad + 3)});
      }
    }
    if (centers && op_.mixing.shift) {
      __syncthreads();
      for_each_in_row(width_, [&](int j) { return op_.mixing.shift[j]; }, [&](int j, float shift) { z_[j] += shift; });
    }
    return squares;
  }

  // Both of the row's totals, for the price of one reduction.
  __device__ Summary summarize(Summary own) const {
    const auto pack = [](float squares, uint32_t peak) { return uint64_t{peak} << 32 | __float_as_uint(squares); };
    const auto unpack = [](uint64_t both) { return Summary{__uint_as_float(uint32_t(both)), uint32_t(both >> 32)}; };
    return unpack(reducer_.reduce(pack(own.squares, own.peak_bits), [&](uint64_t left, uint64_t right) {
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
    for (int quad = thread_index(); quad < z_.quads(); quad += kRowThreads) {
      const float4 v = z_.quad(quad);
      words[quad] = permute_bytes(pair(v.x, v.y), pair(v.z, v.w), 0x5410);
    }
    return grid.scale() * op_.mixing.block_scale;
  }

  // Eight neighbouring lanes hold a group. A warp's lanes past the end of the row only take part in the shuffles.
  __device__ float to_groups(int row, uint32_t* words) const {
    constexpr int kGroupQuads = kGroupColumns / 4;
    float* scales = op_.out.group_scales + int64_t{row} * (z_.quads() / kGroupQuads);
#pragma unroll 1
    for (int quad = thread_index(); quad - lane_index() < z_.quads(); quad += kRowThreads) {
      const auto [a, b, c, d] = quad < z_.quads() ? z_.quad(quad) : float4{};
      const uint32_t peak = max(max(magnitude_bits(a), magnitude_bits(b)), max(magnitude_bits(c), magnitude_bits(d)));
      const AbsmaxGrid grid(reduce_lanes(peak, Max{}, kGroupQuads));
      if (quad >= z_.quads()) continue;
      words[quad] = pack_low_bytes(grid.level(a), grid.level(b), grid.level(c), grid.level(d));
      if (quad % kGroupQuads == 0) scales[quad / kGroupQuads] = grid.scale();
    }
    return op_.mixing.block_scale;
  }

  __device__ float to_codebook(const float* x, int8_t* values) const {
    float rho = 1;
    if (op_.norm == Norm::rms) {
      const double squares = precise_sum(x, width_, reducer_, square);
      rho = inverse_deviation(squares / width_, op_.eps);
    }
    __syncthreads();
    const float length = float(sqrt(precise_sum(z_, width_, reducer_, square)));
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
