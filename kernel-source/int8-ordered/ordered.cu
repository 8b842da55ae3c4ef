// The default attention: float32 queries, and the bits of int8-kv/plain.cu.
#include "int8-ordered/split_attention.cuh"

namespace orbitquant::gpu {

template <typename CacheElement, int kHeadCount>
class ExactQueries {
 public:
  using Element = CacheElement;
  static constexpr int kHeads = kHeadCount;

  __device__ ExactQueries(const float (&queries)[kHeads][kMaxHeadSize], int piece) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
#pragma unroll
      for (int j = 0; j < kPiece; ++j) pieces_[head][j] = queries[head][piece * kPiece + j];
    }
  }

  __device__ PerHead<kHeads> times(const Packed<Element, kPiece>& packed) const {
    float key[kPiece];
    packed.unpack(key);
    PerHead<kHeads> sums{};
#pragma unroll
    for (int j = 0; j < kPiece; ++j) {
#pragma unroll
      for (int head = 0; head < kHeads; ++head) sums.of[head] = fmaf(pieces_[head][j], key[j], sums.of[head]);
    }
    return sums;
  }

 private:
  float pieces_[kHeads][kPiece];
};

template <int kHeads>
using QueriesForInt8 = ExactQueries<int8_t, kHeads>;
template <int kHeads>
using QueriesForBf16 = ExactQueries<uint16_t, kHeads>;

void plan_ordered_attention(Plan& plan, const Attention& op, const KvAppend* fused) {
  if (op.cache.key_scales) plan_split_attention<QueriesForInt8>(plan, "ordered_attention", op, fused);
  else plan_split_attention<QueriesForBf16>(plan, "ordered_attention", op, fused);
}

}  // namespace orbitquant::gpu
