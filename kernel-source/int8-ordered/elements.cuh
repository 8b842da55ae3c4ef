// How a lane reads its piece of a cached key or value.
#pragma once

#include "int8-kv/order.cuh"

namespace orbitquant::gpu {

// kCount elements as they lie in the cache: INT8, or BF16 as uint16_t.
template <typename Element, int kCount>
struct Packed {
  uint32_t words[kCount * sizeof(Element) / 4];

  __device__ void unpack(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < int(sizeof(words) / 4); ++i) {
      if constexpr (sizeof(Element) == 1) from_int8(words[i], values + 4 * i);
      else values[2 * i] = from_bf16(words[i]), values[2 * i + 1] = from_upper_bf16(words[i]);
    }
  }
};

template <typename Element, int kCount>
struct ScaledPiece {
  Packed<Element, kCount> packed;
  float scale;  // 1 for BF16.
};

// The keys or the values of one chunk.
template <typename Element>
struct CacheRows {
  const Element* elements;
  const float* scales;
  int head_size;

  __device__ CacheRows(const void* table, const float* table_scales, int64_t first, int size)
      : elements(static_cast<const Element*>(table) + first * size),
        scales(sizeof(Element) == 1 ? table_scales + first : nullptr),
        head_size(size) {}

  template <int kCount>
  __device__ ScaledPiece<Element, kCount> piece(int position, int index) const {
    // The alignment lets one instruction load up to 16 bytes.
    struct alignas(kCount * sizeof(Element) < 16 ? 8 : 16) Aligned : Packed<Element, kCount> {};
    const Aligned loaded = *reinterpret_cast<const Aligned*>(elements + (position * head_size + index * kCount));
    return {loaded, sizeof(Element) == 1 ? scales[position] : 1};
  }

  // By a warp: every scale, and the elements of the first round trip.
  __device__ void prefetch(int positions) const {
    prefetch_range(elements, min(positions, shortest_chunk(head_size)) * head_size * sizeof(Element));
    if (sizeof(Element) == 1) prefetch_lines(scales, positions * sizeof(float));
  }
};

}  // namespace orbitquant::gpu
