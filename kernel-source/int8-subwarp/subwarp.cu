// Attention with INT8 queries. Each lane of a key's subwarp rounds its own 16 elements of the query
// on a scale of their own, and multiplies by dp4a: no key is converted, and a head takes 6
// instructions a piece instead of 16. All else is the ordered kernel's.
//
// Tolerance: a query element moves by at most 1/254 of the greatest in its piece. On unit-normal
// data the output is within 1% of the ordered kernel's in relative L2 (tests/cuda/test_attention.py).
#include "int8-ordered/split_attention.cuh"

namespace orbitquant::gpu {

template <int kHeadCount>
class Int8Queries {
 public:
  using Element = int8_t;
  static constexpr int kHeads = kHeadCount;

  __device__ Int8Queries(const float (&queries)[kHeads][kMaxHeadSize], int piece) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      const float* query = queries[head] + piece * kPiece;
      uint32_t peak = 0;
#pragma unroll
      for (int j = 0; j < kPiece; ++j) peak = max(peak, magnitude_bits(query[j]));
      const AbsmaxGrid grid(peak);
      scales_[head] = grid.scale();
#pragma unroll
      for (int j = 0; j < kPiece; ++j) {
        pieces_[head].words[j / 4] |= uint32_t{uint8_t(grid.level(query[j]))} << j % 4 * 8;
      }
    }
  }

  __device__ PerHead<kHeads> times(const Packed<int8_t, kPiece>& key) const {
    PerHead<kHeads> sums;
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      int32_t sum = 0;
#pragma unroll
      for (int i = 0; i < kPiece / 4; ++i) sum = dot_bytes(pieces_[head].words[i], key.words[i], sum);
      sums.of[head] = float(sum) * scales_[head];
    }
    return sums;
  }

 private:
  Packed<int8_t, kPiece> pieces_[kHeads]{};
  float scales_[kHeads];
};

void plan_subwarp_attention(Plan& plan, const Attention& op, const KvAppend* fused) {
  if (!op.cache.key_scales) throw std::invalid_argument("subwarp attention needs an INT8 cache");
  plan_split_attention<Int8Queries>(plan, "subwarp_attention", op, fused);
}

}  // namespace orbitquant::gpu
