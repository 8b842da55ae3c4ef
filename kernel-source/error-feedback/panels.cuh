// Rounds one group of columns with error feedback, for 32 rows and one choice of their scales, by one block.
//
// A lane has a row. The columns go by in panels of 64, and a warp has a run of 8 in each. What the earlier panels'
// errors pass on is a matrix product, which all warps take together. The warps then round their runs in turn.
//
// A trellis's search decides a step two runs late. So with a trellis, the errors and the factors' columns at the
// place of step s are those of step s - kDecisionDelay, and a group has two more runs. The warps hand the search on in
// shared memory.
#pragma once

#include "common/collectives.cuh"

namespace orbitquant::gpu {

__device__ inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
__device__ inline float to_reals(int32_t integer) { return float(integer); }
#define INLINE __device__
#define UNROLL _Pragma("unroll")
#include "trellis_search.h"
#undef INLINE
#undef UNROLL
using RowSearch = TrellisSearch<float, int32_t>;

constexpr int kPanelWarps = 8, kPanelThreads = kPanelWarps * kWarp;
constexpr int kRunColumns = 8;
constexpr int kPanelColumns = kPanelWarps * kRunColumns;
constexpr int kMaxCentroids = 256;

struct alignas(16) PanelShared {
  float factors[kPanelColumns][kPanelColumns];  // [step of this panel][step of the panel whose errors are below]
  float errors[kPanelColumns][kWarp];
  float losses[kPanelWarps][kWarp];
  float centroids[kMaxCentroids], boundaries[kMaxCentroids];
  Subsets subsets;
  RowSearch searches[kWarp];
};

// One row's part in rounding a group.
struct RowAttempt {
  const float* weights;  // Rotated.
  float scale;
  uint8_t* codes;  // Null for a lane past the last row.
};

template <bool kTrellis>
class GroupRounder {
 public:
  static constexpr int kDelay = kTrellis ? kDecisionDelay : 0;

  // `errors` is this block's own scratch memory, [steps of a group + kDelay, 32].
  __device__ GroupRounder(const FeedbackRounding& op, int group, PanelShared& block, float* errors)
      : op_(op),
        block_(block),
        errors_(errors),
        begin_(group * op.factors.columns),
        size_(min(op.factors.columns, op.weights.columns - begin_)) {}

  // Writes the row's codes, and returns its loss. The whole block calls it.
  __device__ float operator()(const RowAttempt& row) const {
    if (kTrellis && warp_index() == 0) block_.searches[lane_index()] = {};
    float loss = 0;
#pragma unroll 1
    for (int panel = 0; panel < size_ + kDelay; panel += kPanelColumns) loss += round_panel(panel, row);
    if (kTrellis && warp_index() == 0) loss = block_.searches[lane_index()].loss() * row.scale * row.scale;
    block_.losses[warp_index()][lane_index()] = loss;
    __syncthreads();
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kPanelWarps; ++warp) total += block_.losses[warp][lane_index()];
    return total;
  }

 private:
  // A warp's steps of a panel.
  struct Run {
    int columns[kRunColumns];
    float weights[kRunColumns];  // In units of the row's scale.
    float carried[kRunColumns];  // The earlier steps' errors times their factors.
  };

  __device__ static int first_of_run() { return warp_index() * kRunColumns; }

  // Returns the loss of this warp's run.
  __device__ float round_panel(int panel, const RowAttempt& row) const {
    Run run{};
#pragma unroll
    for (int c = 0; c < kRunColumns; ++c) {
      run.columns[c] = op_.sequence[begin_ + min(panel + first_of_run() + c, size_ - 1)];
      run.weights[c] = row.weights[run.columns[c]];
    }
#pragma unroll
    for (float& weight : run.weights) weight /= fmaxf(row.scale, kLeastPeak);

#pragma unroll 1
    for (int earlier = 0; earlier < panel; earlier += kPanelColumns) {
      stage_factors(panel, earlier);
      stage_errors(earlier);
      __syncthreads();
#pragma unroll 2
      for (int first = 0; first < kPanelColumns; first += kRunColumns) carry(first, run);
      __syncthreads();
    }

    stage_factors(panel, panel);
    __syncthreads();
    float loss = 0;
#pragma unroll 1
    for (int turn = 0; turn < kPanelWarps && panel + turn * kRunColumns < size_ + kDelay; ++turn) {
      if (turn == warp_index()) {
        if constexpr (kTrellis) search_run(panel, row, run);
        else loss = round_run(panel, row, run);
      }
      __syncthreads();
      // A run that the group's end cuts short leaves some errors unset, but only to steps that do not exist.
      if (turn < warp_index()) carry(turn * kRunColumns, run);
    }
    __syncthreads();
    return loss;
  }

  // Steps past the group's end get the last one's factors, which nothing uses. Those before its start have no error.
  __device__ void stage_factors(int panel, int earlier) const {
    const int source = thread_index() % kPanelColumns;
    const int column = min(max(earlier + source - kDelay, 0), size_ - 1);
    const auto load = [&](int step) { return op_.factors[begin_ + min(panel + step, size_ - 1)][column]; };
    const auto keep = [&](int step, float factor) { block_.factors[step][source] = factor; };
    for_each_loaded<16>(thread_index() / kPanelColumns, kPanelThreads / kPanelColumns, kPanelColumns, load, keep);
  }

  // Each thread reads back the errors that it wrote itself.
  __device__ void stage_errors(int earlier) const {
    const auto load = [&](int step) { return errors_[(earlier + step) * kWarp + lane_index()]; };
    const auto keep = [&](int step, float error) { block_.errors[step][lane_index()] = error; };
    for_each_loaded<kRunColumns>(first_of_run(), 1, first_of_run() + kRunColumns, load, keep);
  }

  // Passes on the 8 staged errors from `first` on.
  __device__ void carry(int first, Run& run) const {
#pragma unroll
    for (int i = 0; i < kRunColumns; i += 4) {
      const auto error = [&](int offset) { return block_.errors[first + i + offset][lane_index()]; };
      const float4 errors{error(0), error(1), error(2), error(3)};
#pragma unroll
      for (int c = 0; c < kRunColumns; ++c) {
        const float4 factors = *reinterpret_cast<const float4*>(&block_.factors[first_of_run() + c][first + i]);
        const float half = fmaf(factors.y, errors.y, fmaf(factors.x, errors.x, run.carried[c]));
        run.carried[c] = fmaf(factors.w, errors.w, fmaf(factors.z, errors.z, half));
      }
    }
  }

  __device__ float round_run(int panel, const RowAttempt& row, Run& run) const {
    float loss = 0;
#pragma unroll
    for (int c = 0; c < kRunColumns; ++c) {
      const int step = first_of_run() + c;
      if (panel + step >= size_) break;
      const float pivot = block_.factors[step][step];
      const float target = run.weights[c] + run.carried[c] / pivot;
      const int code = nearest_code(target);
      const float centroid = block_.centroids[code];
      const float miss = (target - centroid) * pivot * row.scale;
      const float error = run.weights[c] - centroid;
      loss = fmaf(miss, miss, loss);
#pragma unroll
      for (int later = c + 1; later < kRunColumns; ++later) {
        run.carried[later] = fmaf(block_.factors[first_of_run() + later][step], error, run.carried[later]);
      }
      block_.errors[step][lane_index()] = error;
      errors_[(panel + step) * kWarp + lane_index()] = error;
      if (row.codes) row.codes[run.columns[c]] = code;
    }
    return loss;
  }

  __device__ void search_run(int panel, const RowAttempt& row, Run& run) const {
    RowSearch search = block_.searches[lane_index()];
#pragma unroll
    for (int c = 0; c < kRunColumns; ++c) {
      const int place = first_of_run() + c, step = panel + place;
      if (step >= size_ + kDelay) break;
      const auto [nibble, error] = search.decide();
      if (row.codes && step >= kDelay) row.codes[op_.sequence[begin_ + step - kDelay]] = uint8_t(nibble);
      block_.errors[place][lane_index()] = error;
      errors_[step * kWarp + lane_index()] = error;
#pragma unroll
      for (int later = c; later < kRunColumns; ++later) {
        run.carried[later] = fmaf(block_.factors[first_of_run() + later][place], error, run.carried[later]);
      }
      if (step >= size_) continue;

      const int shifting_column = run.columns[c] - kTrellisLag;
      const bool starts_chain = shifting_column < begin_;
      const float shift = starts_chain && shifting_column >= 0 && row.codes ? row.codes[shifting_column] : 0;
      search.extend(block_.subsets,
                    {run.weights[c], run.carried[c], op_.factors[begin_ + step], step, starts_chain, shift});
    }
    block_.searches[lane_index()] = search;
  }

  __device__ int nearest_code(float target) const {
    int below = 0;
#pragma unroll 1
    for (int half = op_.centroid_count / 2; half > 0; half /= 2) {
      if (block_.boundaries[below + half - 1] < target) below += half;
    }
    return below;
  }

  const FeedbackRounding& op_;
  PanelShared& block_;
  float* const errors_;
  const int begin_, size_;
};

}  // namespace orbitquant::gpu
