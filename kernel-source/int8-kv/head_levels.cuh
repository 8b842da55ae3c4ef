// Makes one head's query, key or value INT8, by a warp and in its registers.
#pragma once

#include "common/collectives.cuh"
#include "common/numbers.cuh"

namespace orbitquant::gpu {

// A lane holds four neighbouring elements of each run of 128, which become one word. Those past the head are zeros.
class HeadLevels {
 public:
  // `head[j]` gives an element.
  template <typename Head>
  __device__ HeadLevels(const Head& head, int size) : size_(size) {
    for_each_run([&](int run) {
      const int first = 4 * word_of(run);
      const int existing = min(first, size - 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) elements_[run][i] = head[existing + i];
      pin_loads();
#pragma unroll
      for (float& element : elements_[run]) element = first < size ? element : 0;
    });
  }

  // Butterflies at strides 1, 2, 4, ... within blocks of at least 16.
  __device__ void rotate(int block) {
    for_each_run([&](int run) {
      float (&own)[4] = elements_[run];
      butterfly(own[0], own[1]);
      butterfly(own[2], own[3]);
      butterfly(own[0], own[2]);
      butterfly(own[1], own[3]);
#pragma unroll 1
      for (int distance = 1; distance < min(block / 4, kWarp); distance *= 2) {
        const float sign = lane_index() & distance ? -1 : 1;
#pragma unroll
        for (float& element : own) element = fmaf(element, sign, __shfl_xor_sync(kAllLanes, element, distance));
      }
    });
#pragma unroll
    for (int distance = 1; distance < kRuns; distance *= 2) {
      if (distance * kRunElements >= block) break;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
#pragma unroll
        for (int i = 0; i < 4 && !(run & distance); ++i) butterfly(elements_[run][i], elements_[run | distance][i]);
      }
    }
  }

  // The largest magnitude_bits() among this lane's elements.
  __device__ uint32_t lane_peak() const {
    uint32_t peak = 0;
    for_each_run([&](int run) {
#pragma unroll
      for (const float element : elements_[run]) peak = max(peak, magnitude_bits(element));
    });
    return peak;
  }

  // Calls store(word's number, its four levels) for every word of the runs that the head reaches.
  template <typename Store>
  __device__ void quantize(const AbsmaxGrid& grid, Store store) const {
    for_each_run([&](int run) {
      const auto level = [&](int i) { return uint32_t(grid.level(elements_[run][i])); };
      store(word_of(run), pack_low_bytes(level(0), level(1), level(2), level(3)));
    });
  }

  // The same, on the head's own grid. Returns its scale.
  template <typename Store>
  __device__ float quantize(Store store) const {
    const AbsmaxGrid grid(reduce_lanes(lane_peak(), Max{}));
    quantize(grid, store);
    return grid.scale();
  }

  static constexpr int kRunElements = 4 * kWarp;

 private:
  static constexpr int kRuns = kMaxHeadSize / kRunElements;

  __device__ static int word_of(int run) { return run * kWarp + lane_index(); }

  __device__ static void butterfly(float& a, float& b) {
    const float sum = a + b;
    b = a - b;
    a = sum;
  }

  template <typename Visit>
  __device__ void for_each_run(Visit visit) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (run * kRunElements < size_) visit(run);
    }
  }

  const int size_;
  float elements_[kRuns][4]{};
};

}  // namespace orbitquant::gpu
