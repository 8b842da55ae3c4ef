// Finds where a filter cuts, without sorting.
//
// Top-k and top-p are one rule: going down from the best score, everything is dropped once the tokens
// passed add up to some Amount. Masses are integers, so atomics give the same sums in any order.
#pragma once

#include "sampler/scores.cuh"

namespace orbitquant::gpu {

constexpr int kBucketBits = 11;
constexpr int kBuckets = 1 << kBucketBits;

struct Amount {
  uint32_t count;
  uint64_t mass;

  __device__ Amount operator+(Amount other) const { return {count + other.count, mass + other.mass}; }
  __device__ bool reaches(Amount limit) const { return count >= limit.count && mass >= limit.mass; }
};

// Bucket 0 holds the best scores.
struct Histogram {
  uint32_t counts[kBuckets], low_masses[kBuckets], high_masses[kBuckets];

  __device__ Amount operator[](int bucket) const {
    return {counts[bucket], uint64_t{high_masses[bucket]} << 32 | low_masses[bucket]};
  }

  // The carry is passed by hand, since a 64-bit atomic in shared memory is a compare-and-swap loop.
  __device__ void add(int bucket, Amount amount) {
    atomicAdd(&counts[bucket], amount.count);
    if (amount.mass == 0) return;
    const uint32_t low = uint32_t(amount.mass), carry = atomicAdd(&low_masses[bucket], low) > ~low;
    atomicAdd(&high_masses[bucket], uint32_t(amount.mass >> 32) + carry);
  }

  __device__ void clear() {
    for (int i = thread_index(); i < kBuckets; i += kSliceThreads) counts[i] = low_masses[i] = high_masses[i] = 0;
  }
};

// The bucket in which a limit is reached, with the running total on either side of it.
// If it never is, the bucket is kBuckets and both totals are the whole.
struct Crossing {
  int bucket;
  Amount before, through;
};

struct Cut {
  uint32_t least_key;  // Of what stays.
  Amount kept;
};

// Lies in shared memory. Its methods hold barriers, and give every thread the answer.
struct Selector {
  Histogram histogram;
  Amount warp_totals[kSliceThreads / kWarp];
  Crossing crossing;

  // `above` is what has been passed before bucket 0; it must not reach the limit.
  __device__ Crossing find_crossing(const Histogram& buckets, Amount above, Amount limit) {
    constexpr int kOwn = kBuckets / kSliceThreads;
    Amount own[kOwn], own_total{};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) own[i] = buckets[thread_index() * kOwn + i], own_total = own_total + own[i];
    Amount passed = above + total_of_earlier_threads(own_total);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const Amount through = passed + own[i];
      if (!passed.reaches(limit) && through.reaches(limit)) crossing = {thread_index() * kOwn + i, passed, through};
      passed = through;
    }
    if (thread_index() == kSliceThreads - 1 && !passed.reaches(limit)) crossing = {kBuckets, passed, passed};
    __syncthreads();
    return crossing;
  }

  // The exact cut, eleven bits of its key at a time. for_each(visit) calls visit(key, mass) for each
  // of this thread's share of the entries.
  template <typename ForEach>
  __device__ Cut find_cut(ForEach for_each, Amount above, Amount limit) {
    uint32_t prefix = 0;  // Of the inverted key, which rises as scores fall.
#pragma unroll 1
    for (int shift = 2 * kBucketBits;; shift -= kBucketBits) {
      histogram.clear();
      __syncthreads();
      for_each([&](uint32_t key, uint64_t mass) {
        const uint32_t digits = ~key >> shift;
        if (digits / kBuckets == prefix) histogram.add(digits % kBuckets, {1, mass});
      });
      __syncthreads();
      const Crossing found = find_crossing(histogram, above, limit);
      if (found.bucket == kBuckets) return {0, found.through};
      prefix = prefix * kBuckets + found.bucket, above = found.before;
      if (shift == 0) return {~prefix, found.through};
    }
  }

 private:
  __device__ Amount total_of_earlier_threads(Amount own) {
    Amount earlier{}, group = own;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const Amount other{__shfl_xor_sync(kAllLanes, group.count, distance),
                         __shfl_xor_sync(kAllLanes, group.mass, distance)};
      if (lane_index() & distance) earlier = earlier + other;
      group = group + other;
    }
    if (lane_index() == 0) warp_totals[warp_index()] = group;
    __syncthreads();
#pragma unroll 4
    for (int warp = 0; warp < warp_index(); ++warp) earlier = earlier + warp_totals[warp];
    return earlier;
  }
};

}  // namespace orbitquant::gpu
