// From a tile's finished sums to Matmul's output.
#pragma once

#include "common/numbers.cuh"

namespace orbitquant::gpu {

__device__ inline float activate(Activation activation, float y) {
  switch (activation) {
    case Activation::silu: return y / (1 + expf(-y));
    case Activation::gelu: return 0.5f * y * (1 + erff(y * 0.70710678f));
    case Activation::gelu_tanh: return 0.5f * y * (1 + tanhf(0.79788456f * (y + 0.044715f * y * y * y)));
    default: return y;
  }
}

// One value for each of a lane's two weight rows.
struct RowPair {
  float upper, lower;
};

__device__ inline RowPair read_pair(const float* per_row, int tile) {
  const float* upper = per_row + kTileRows * tile + lane_index() / 4;
  return {__ldg(upper), __ldg(upper + 8)};
}

template <typename Sum>
__device__ void write_tile(const Matmul& op, int tile, Fragment<Sum> sums, RowPair scales, const float* token_scales) {
  const RowPair bias = op.bias ? read_pair(op.bias, tile) : RowPair{};
  const int column = (op.gated ? 8 : kTileRows) * tile + lane_index() / 4;
  const bool has_upper = column < op.out.columns, has_lower = !op.gated && column + 8 < op.out.columns;
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * (lane_index() % 4) + i;
    if (token >= op.x.rows) break;
    float* out = op.out[token] + column;
    RowPair old{};  // Both reads start before either write.
    if (op.combine != Combine::store) old = {has_upper ? out[0] : 0, has_lower ? out[8] : 0};

    const auto finish = [&](Sum sum, float scale, float offset) {
      return soft_cap(float(sum) * (token_scales[token] * scale) + offset, op.softcap);
    };
    const auto combine = [&](float before, float y) {
      return op.combine == Combine::store ? y : op.combine == Combine::add ? before + y : before * y;
    };
    const float upper = activate(op.activation, finish(i ? sums.at[1] : sums.at[0], scales.upper, bias.upper));
    const float lower = finish(i ? sums.at[3] : sums.at[2], scales.lower, bias.lower);
    if (has_upper) out[0] = combine(old.upper, op.gated ? upper * lower : upper);
    if (has_lower) out[8] = combine(old.lower, activate(op.activation, lower));
  }
}

}  // namespace orbitquant::gpu
