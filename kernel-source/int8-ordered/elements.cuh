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

// The keys or the values of one chunk, which may span several pages.
template <typename Element>
struct CacheRows {
  const Element* elements;
  const float* scales;
  const uint32_t* indices;  // In shared memory: Cache::index() of each of the chunk's positions.
  int head_size;

  __device__ CacheRows(const void* table, const float* table_scales, const uint32_t* indices, int head_size)
      : elements(static_cast<const Element*>(table)), scales(table_scales), indices(indices), head_size(head_size) {}

  template <int kCount>
  __device__ ScaledPiece<Element, kCount> piece(int position, int piece_index) const {
    // The alignment lets one instruction load up to 16 bytes.
    struct alignas(kCount * sizeof(Element) < 16 ? 8 : 16) Aligned : Packed<Element, kCount> {};
    const uint32_t index = indices[position];
    const Aligned loaded = *reinterpret_cast<const Aligned*>(at(index) + piece_index * kCount);
    return {loaded, sizeof(Element) == 1 ? scales[index] : 1};
  }

  // By a warp: every scale, and the elements of the first round trip. The chunk starts at position `begin`.
  __device__ void prefetch(int begin, int size) const {
#pragma unroll 1
    for (int done = 0, run; done < size; done += run) {
      run = min(size - done, kPagePositions - (begin + done) % kPagePositions);
      if (done < shortest_chunk(head_size)) prefetch_range(at(indices[done]), run * head_size * sizeof(Element));
      if (sizeof(Element) == 1) prefetch_lines(scales + indices[done], run * sizeof(float));
    }
  }

 private:
  __device__ const Element* at(uint32_t index) const { return elements + uint64_t{index} * uint32_t(head_size); }
};

}  // namespace orbitquant::gpu
