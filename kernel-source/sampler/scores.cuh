// From logits to scores. The grid is (slice of the vocabulary, row) in every kernel that uses this.
#pragma once

#include "common/collectives.cuh"
#include "common/numbers.cuh"

namespace orbitquant::gpu {

constexpr int kSliceThreads = 512;
constexpr int kIdsPerThread = 4;
constexpr int kSliceIds = kSliceThreads * kIdsPerThread;  // 25 blocks for 50,000 ids, 128 for 262,144.

inline dim3 slice_grid(const Scoring& scoring) {
  return dim3(ceil_div(scoring.logits.columns, kSliceIds), scoring.logits.rows);
}

// This thread's i-th column, which may lie past the last.
__device__ inline int own_column(int i) { return blockIdx.x * kSliceIds + i * kSliceThreads + thread_index(); }

// Holds the dependency wait. A row may be read ahead of it, but its sampler may not.
__device__ inline RowSampler wait_for_sampler(const Scoring& scoring) {
  const Row place = scoring.rows[blockIdx.y];
  wait_for_previous_kernel();
  return RowSampler(scoring, blockIdx.y, place);
}

// A token's logit in a row, and in that row's guidance partner.
struct LogitPair {
  float own, partner;
};

// This thread's logits, all loaded at once. Past the last column they repeat it.
struct SliceLogits {
  LogitPair at[kIdsPerThread];

  __device__ SliceLogits(const Scoring& scoring, const Sampler& sampler) {
    const float *own = scoring.logits[blockIdx.y], *partner = scoring.logits[blockIdx.y + (sampler.guided != 0)];
#pragma unroll
    for (int i = 0; i < kIdsPerThread; ++i) {
      const int column = min(own_column(i), scoring.logits.columns - 1);
      at[i] = {own[column], partner[column]};
    }
    pin_loads();
  }
};

// What a row's biases and history do to each id of a slice.
struct SliceAdjustments {
  float biases[kSliceIds];
  int repetitions[kSliceIds], outputs[kSliceIds];
};

// Scores the block's slice for a running row.
class SliceScorer {
 public:
  // Holds barriers. `adjustments` is shared memory.
  __device__ SliceScorer(const Scoring& scoring, const RowSampler& sampler, SliceAdjustments& adjustments)
      : scoring_(scoring), sampler_(sampler), adjustments_(adjustments) {
    const int repetition_span = sampler.repetition_span(), output_span = sampler.output_span();
    is_adjusted_ = repetition_span || output_span || sampler.bias_count;
    if (!is_adjusted_) return;
    for (int i = thread_index(); i < kSliceIds; i += kSliceThreads) {
      adjustments.biases[i] = adjustments.repetitions[i] = adjustments.outputs[i] = 0;
    }
    __syncthreads();
    const auto offset_of = [&](int id) { return uint32_t(id - scoring.first_id - blockIdx.x * kSliceIds); };
    const auto load = [&](int age) { return sampler.token_aged(age); };
    const int span = max(repetition_span, output_span);
    for_each_loaded<kIdsPerThread>(thread_index(), kSliceThreads, span, load, [&](int age, int id) {
      const uint32_t offset = offset_of(id);
      if (offset < kSliceIds && age < repetition_span) atomicAdd(&adjustments.repetitions[offset], 1);
      if (offset < kSliceIds && age < output_span) atomicAdd(&adjustments.outputs[offset], 1);
    });
    for (int i = thread_index(); i < sampler.bias_count; i += kSliceThreads) {
      const int at = scoring.first_bias_of(blockIdx.y) + i;
      const uint32_t offset = offset_of(scoring.bias_ids[at]);
      if (offset < kSliceIds) adjustments.biases[offset] = scoring.bias_values[at];
    }
    __syncthreads();
  }

  // An id that is not allowed scores -inf, whatever its logits hold.
  __device__ float score(int column, LogitPair logits) const {
    if (!is_allowed(column)) return -INFINITY;
    const auto [own, partner] = logits;
    const float score = sampler_.guided ? partner + sampler_.guidance * (own - partner) : own;
    return is_adjusted_ ? adjusted(score, column % kSliceIds) : score;
  }

 private:
  __device__ float adjusted(float score, int offset) const {
    score += adjustments_.biases[offset];
    if (const int count = adjustments_.repetitions[offset]) {
      const float penalty = sampler_.repetition_penalty;
      const float factor = sampler_.penalty_window > 0 && count > 1 ? powf(penalty, count) : penalty;
      score = score < 0 ? score * factor : score / factor;
    }
    const int drawn = adjustments_.outputs[offset];
    return drawn ? score - (sampler_.presence_penalty + sampler_.frequency_penalty * float(drawn)) : score;
  }

  __device__ bool is_allowed(int column) const {
    const int id = scoring_.first_id + column;
    if (column >= scoring_.logits.columns) return false;
    if (sampler_.masked && !(scoring_.mask_of(blockIdx.y)[id / 32] >> id % 32 & 1)) return false;
    if (sampler_.is_end_id(id)) return sampler_.step >= sampler_.min_tokens;
    return id >= sampler_.allowed_begin && id < sampler_.allowed_end;
  }

  const Scoring& scoring_;
  const RowSampler& sampler_;
  const SliceAdjustments& adjustments_;
  bool is_adjusted_;
};

}  // namespace orbitquant::gpu
