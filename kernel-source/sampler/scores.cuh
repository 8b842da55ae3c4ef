// From logits to scores. The grid is (slice of the vocabulary, row) in every kernel of this folder.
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
__device__ inline Sampler wait_for_sampler(const Scoring& scoring) {
  const Sampler& sampler = scoring.sampler_of(blockIdx.y);
  wait_for_previous_kernel();
  return sampler;
}

// Keys order as scores do. NaN counts as +inf, -0 as +0, and no score has the key 0.
constexpr uint32_t kKeyOfMinusInfinity = 0x007FFFFF, kKeyOfInfinity = 0xFF800000;

__device__ inline uint32_t key_of(float score) {
  if (score != score) return kKeyOfInfinity;
  const uint32_t bits = __float_as_uint(score == 0 ? 0.0f : score);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float score_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key); }

__device__ inline bool is_end_id(const Sampler& sampler, int id) {
  bool found = false;
#pragma unroll
  for (const int end_id : sampler.end_ids) found |= id == end_id;
  return found;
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

// Scores the block's slice for a running row.
class SliceScorer {
 public:
  // Holds barriers. `occurrences` is shared memory.
  __device__ SliceScorer(const Scoring& scoring, const Sampler& sampler, int (&occurrences)[kSliceIds])
      : scoring_(scoring), sampler_(sampler), occurrences_(occurrences) {
    if (sampler.repetition_penalty == 1) return;
    for (int i = thread_index(); i < kSliceIds; i += kSliceThreads) occurrences[i] = 0;
    __syncthreads();
    const int kept = min(sampler.history_length, scoring.ring_size);
    const int count = sampler.penalty_window > 0 ? min(kept, sampler.penalty_window) : kept;
    const int32_t* ring = scoring.history_of(blockIdx.y);
    const auto load = [&](int age) { return ring[(sampler.history_length - 1 - age) % scoring.ring_size]; };
    for_each_loaded<kIdsPerThread>(thread_index(), kSliceThreads, count, load, [&](int, int id) {
      const uint32_t offset = id - scoring.first_id - blockIdx.x * kSliceIds;
      if (offset < kSliceIds) atomicAdd(&occurrences[offset], 1);
    });
    __syncthreads();
  }

  // An id that is not allowed scores -inf, whatever its logits hold.
  __device__ float score(int column, LogitPair logits) const {
    if (!is_allowed(column)) return -INFINITY;
    const auto [own, partner] = logits;
    const float score = sampler_.guided ? partner + sampler_.guidance * (own - partner) : own;
    const float penalty = sampler_.repetition_penalty;
    const int count = penalty == 1 ? 0 : occurrences_[column % kSliceIds];
    if (count == 0) return score;
    const float factor = sampler_.penalty_window > 0 && count > 1 ? powf(penalty, count) : penalty;
    return score < 0 ? score * factor : score / factor;
  }

 private:
  __device__ bool is_allowed(int column) const {
    const int id = scoring_.first_id + column;
    if (column >= scoring_.logits.columns) return false;
    if (is_end_id(sampler_, id)) return sampler_.step >= sampler_.min_tokens;
    return id >= sampler_.allowed_begin && id < sampler_.allowed_end;
  }

  const Scoring& scoring_;
  const Sampler& sampler_;
  const int* occurrences_;
};

}  // namespace orbitquant::gpu
