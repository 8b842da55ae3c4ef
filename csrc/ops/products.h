// Matrices, the ops that prepare rows for them, and their products, with and without experts.
#pragma once

#include "ops/common.h"

namespace orbitquant {

enum class Format : int32_t { codebook4, int8, int8_groups, bf16, codebook5, trellis4, trellis3, mxfp4 };

// level[n, k] = codebook[nibble[n, k]] + nibble[n, k - kTrellisLag], where a nibble before the first counts as 0.
// The nibbles of trellis3 are even, and four words of them are stored in three. See orbitquant/method/trellis.py.
ORBITQUANT_SHARED constexpr bool is_trellis(Format format) {
  return format == Format::trellis4 || format == Format::trellis3;
}
constexpr int kTrellisLag = 8;
constexpr int kTrellisSubsets = 4, kSubsetSize = 4;

// A weight of these formats has a nibble, which picks one of 16 levels. With codebook5 it has a sign bit as well.
ORBITQUANT_SHARED constexpr bool has_codebook(Format format) {
  return format == Format::codebook4 || format == Format::codebook5 || format == Format::mxfp4 || is_trellis(format);
}

// weight[n, k] = scales[n] * level[n, k], times group_scales[n / 16, k / 32, n % 16] if present.
// The levels lie tile by tile, in the back end's own order (orbitquant/formats/layouts.py).
//
// With mxfp4, the levels are twice the values of FP4, and a group's scale is a float32 of which only the exponent's
// byte is stored. group_scales[n / 16, k / 64, n % 16] holds two such bytes, the earlier group's in its lower half.
struct Matrix {
  const void* data;
  const float* scales;           // [round_up(rows, 16)]
  const uint16_t* group_scales;  // BF16 for int8_groups, and pairs of exponents for mxfp4
  Format format;
  int32_t rows, columns;  // Before padding.
  // The level of each nibble: in -127..127 for codebook4, and in 1..127 for codebook5. A trellis's levels lie around 0
  // and within 127 of each other.
  int8_t codebook[16];
};

// Rows ready for a product: x[m, k] = scales[m] * values[m, k], zero from `columns` to the stride.
struct Activations {
  void* values;   // [rows, round_up(columns, 64)]: int8 in -127..127, or float32 for BF16 weights
  float* scales;  // [rows]; NaN or infinite if the row held such a value
  int32_t rows, columns;
  // Only for mxfp4 weights: [rows, round_up(columns, 64) / 32], a further factor for each group of 32 columns. Those
  // weights cannot be rotated, so this is what keeps an outlier from coarsening the whole row.
  float* group_scales = nullptr;
};

// A per-channel multiplier and the RPBH rotation: z[j] = u[order[j]] * multiplier[j] + shift[j],
// then butterflies (a + b, a - b) at strides 1, 2, 4, ... within each block of z. Norm weights,
// channel scales and the rotation's signs are all folded into multiplier and shift.
struct Mixing {
  const int32_t* order;
  const float* multiplier;
  const float* shift;  // Optional; only with Norm::layer.
  int32_t block;       // A power of two that divides the width; 1 does not rotate.
  float block_scale;   // block^(-1/2)
  bool permutes;       // False if order[j] is j, so that a kernel need not read it.
};

// out[m, order[j]] = butterflies(level[token])[j] * (scales[token] * block_scale) * multiplier[j],
// which undoes the mixing of a table that is also the output head. Inactive rows get zeros.
struct Embed {
  const Row* rows;
  Matrix table;  // int8 or bf16
  Mixing mixing;
  const float* position_table;  // Optional [positions, width], added to the result.
  Floats out;
};

enum class Norm : int32_t { none, rms, layer };
enum class Quantizer : int32_t { none, absmax, codebook, absmax_groups };

// Norm, mixing and quantization in one pass. Under Norm::rms, u = x and the factor
// rho = (mean(x^2) + eps)^(-1/2) goes into the row's scale. Under Norm::layer,
// u = (x - mean) * (variance + eps)^(-1/2) and rho = 1. With v = butterflies(z):
//
//   none      values = v * block_scale (float32); scale = rho
//   absmax    peak = max(max |v|, kLeastPeak); values = rint(v * (127 / peak));
//             scale = peak / 127 * block_scale * rho
//   codebook  z is first divided by |z| + quantizer_eps / rho; values = levels[the number of
//             boundaries below v * block_scale]; scale = |z| * rho * level_scale
//   absmax_groups  as absmax, with a peak for each 32 columns; group_scales = peak / 127; scale = block_scale * rho
//
// Sums that can move an integer (LayerNorm's, and the codebook quantizer's) are taken in float64
// and rounded to float32 at the end, so that their order does not show.
struct RmsQuant {
  Floats x;
  Norm norm;
  float eps;
  Mixing mixing;
  Quantizer quantizer;
  const float* boundaries;  // [level_count - 1]
  const int8_t* levels;     // [level_count], a power of two up to 256
  int32_t level_count;
  float level_scale, quantizer_eps;
  Activations out;
};

// out = ((accumulate ? out : 0) + norm(x) * weight + bias) * out_scale, for norms that feed no
// product directly. `out` may be `x`.
struct Normalize {
  Floats x;
  Norm norm;
  float eps;
  const float* weight;
  const float* bias;  // Optional.
  bool accumulate;
  float out_scale;
  Floats out;
};

enum class Activation : int32_t { none, silu, gelu, gelu_tanh };
enum class Combine : int32_t { store, add, multiply };

// y[m, n] = float(sum_k values[m, k] * level[n, k]) * (x.scales[m] * weight.scales[n]) + bias[n],
// then softcap * tanh(y / softcap) if softcap > 0, then the activation, then combined into out.
// Up to 8 rows this is the GEMV, above that the GEMM. A row's result never depends on the others.
//
// If gated, rows 0-7 of each tile are gates and rows 8-15 their partners:
// column 8 * tile + i of the result is activation(y[16 * tile + i]) * y[16 * tile + 8 + i].
struct Matmul {
  Activations x;
  Matrix weight;
  const float* bias;  // Optional [round_up(weight.rows, 16)].
  float softcap;
  Activation activation;
  bool gated;
  Combine combine;
  const uint8_t* wanted_tiles;  // Optional [x.rows, tiles]. A tile that no row wants may be skipped.
  Floats out;
};

// A run of `slots` whose choices all name one expert.
struct ExpertGroup {
  int32_t expert, begin, count;
};

// Which experts the rows go to. Choice j of row m has the slot m * chosen + j.
struct Routing {
  int32_t* choices;     // [rows, chosen], the best first
  float* weights;       // [rows, chosen]
  int32_t* slots;       // All of them, in order of their experts, and then of their numbers.
  ExpertGroup* groups;  // [group_count]: one for each expert that was chosen, in order, and then zeros.
  int32_t rows, chosen, experts, group_count;
};

// Each row chooses the experts with the highest logits; ties go to the lowest, and NaN counts as +inf.
// A weight is the expert's share of a softmax, times its scale.
struct Route {
  Floats logits;
  bool among_chosen;  // The softmax covers only the chosen experts.
  const float* expert_scales;
  Routing routing;
};

// gpt-oss's gate. With g = min(gate, limit), the result is g * sigmoid(alpha * g) * (clamp(partner, -limit, limit) +
// 1).
struct ClampedGate {
  float limit, alpha;  // The limit is 0 if the gate is of the usual kind.
};

// A Matmul in which each slot has its own expert's matrix. An expert's weights are read once for all its slots.
//
// With mxfp4 weights, each group of 32 columns has an INT32 sum. Every back end takes the groups in their order, by
// total = fma(float(sum), the weight's group scale * x's group scale, total). A GPU has that format only for experts.
struct ExpertMatmul {
  // Its weight is the first expert's, and the others follow in memory, as do their biases. It stores a row
  // for each slot. Its input has a row for each slot too, or else one for each of the routing's rows.
  Matmul product;
  Routing routing;
  ClampedGate clamp;  // Takes the place of a gated product's activation.

  ORBITQUANT_SHARED int input_of(int slot) const {
    return product.x.rows == routing.rows ? slot / routing.chosen : slot;
  }
  ORBITQUANT_SHARED int tiles_per_expert() const { return ceil_div(product.weight.rows, kTileRows); }
};

// out[m] = (accumulate ? out[m] : 0) + the sum over j, in order, of weights[m, j] * x[m * chosen + j],
// and then + sigmoid(shared_logits[m]) * shared[m], for an expert that every row goes to.
struct Blend {
  Floats x;
  Routing routing;
  Floats shared, shared_logits;  // Optional, together.
  bool accumulate;
  Floats out;
};

// Rotates each row, rounds it to the codebook with error feedback, and replaces it by what its codes stand for.
//
// Columns are rounded in the order of `sequence`, in groups of factors.columns. A group's rows of `factors` are a lower
// triangular L, whose L^T L is its Hessian. With e_i the error of step i, the loss is the sum over j of
// (sum over i <= j of L_ji e_i)^2, and step j takes the code that makes its own term smallest.
// Back ends take its sums in different orders, so they agree in their loss, and not in every code.
//
// With `subsets`, the codes are a trellis's, and `centroids` is its table; see trellis_search.h. A group is then a
// range of columns, in whose sequence each column follows the one kTrellisLag before it, if that is in the group too.
struct FeedbackRounding {
  Floats weights;
  const int32_t* places;              // Where the permutation puts each column.
  const float *multiplier, *inverse;  // For each column, before the butterflies and after those that undo them.
  int32_t block;
  const int32_t* sequence;
  Floats factors;
  const float *centroids, *boundaries;
  const int32_t* subsets;  // Optional [kTrellisSubsets, kSubsetSize] nibbles, in place of the boundaries.
  const float* choices;    // A row's scale is its norm times the one with the least loss, rounded to BF16.
  int32_t centroid_count, choice_count;
  uint8_t* codes;
  float* scales;
};

}  // namespace orbitquant
