// From a tile's finished sums to Matmul's output.
#pragma once

#include "common/activations.cuh"

namespace orbitquant::gpu {

// One value for each of a lane's two weight rows.
struct RowPair {
  float upper, lower;
};

__device__ inline RowPair read_pair(const float* per_row, int tile) {
  const float* upper = per_row + kTileRows * tile + lane_index() / 4;
  return {__ldg(upper), __ldg(upper + 8)};
}

// No other thread touches `out`. The atomic spares the kernel's last warp a round trip to L2, and
// rounds as an addition does, except that it flushes subnormals. The Triton product flushes them too.
__device__ inline void combine(Combine how, float* out, float y) {
  if (how == Combine::add) atomicAdd(out, y);
  else *out = how == Combine::store ? y : *out * y;
}

// One of the 8 tokens of a Fragment.
struct Token {
  float scale;
  float* out;
};

// What only an expert's product has.
struct ExpertEpilogue {
  int first_tile;  // Of the expert, among all experts' biases.
  ClampedGate clamp;
};

// `find(i)` gives Token i, for i < count.
template <typename Sum, typename Find>
__device__ void write_tile(const Matmul& op, int tile, Fragment<Sum> sums, RowPair scales, int count, Find find,
                           ExpertEpilogue expert = {}) {
  // Adding -0 changes no bit.
  const RowPair bias = op.bias ? read_pair(op.bias, expert.first_tile + tile) : RowPair{-0.0f, -0.0f};
  const int column = (op.gated ? 8 : kTileRows) * tile + lane_index() / 4;
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    const int index = 2 * (lane_index() % 4) + i;
    if (index >= count) break;
    const Token token = find(index);
    const auto finish = [&](Sum sum, float scale, float offset) {
      return soft_cap(float(sum) * (token.scale * scale) + offset, op.softcap);
    };
    const float upper = activate(op.activation, finish(i ? sums.at[1] : sums.at[0], scales.upper, bias.upper));
    const float lower = finish(i ? sums.at[3] : sums.at[2], scales.lower, bias.lower);
    float* out = token.out + column;
    const float gated = expert.clamp.limit > 0 ? apply_gate(expert.clamp, upper, lower) : upper * lower;
    if (column < op.out.columns) combine(op.combine, out, op.gated ? gated : upper);
    if (!op.gated && column + 8 < op.out.columns) combine(op.combine, out + 8, activate(op.activation, lower));
  }
}

}  // namespace orbitquant::gpu
