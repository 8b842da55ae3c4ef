// One block's attention over one chunk, for up to kHeads query heads that share each read of the cache.
//
// All of the chunk's scores come first and wait in shared memory. Nothing is ever rescaled, and the
// queries have left the registers before the sums of values need them.
#pragma once

#include "common/collectives.cuh"
#include "bf16-kv/elements.cuh"

namespace orbitquant::gpu {

constexpr int kChunkWarps = kChunkThreads / kWarp;
constexpr int kBytesInFlight = 64;  // Per thread: 32 KB for a multiprocessor's two blocks.

// A value for each head, which one instruction can read.
template <int kHeads>
struct alignas(4 * kHeads) PerHead {
  float of[kHeads];
};

struct Totals {
  float sum, mass;
};

template <int kHeads>
struct alignas(16) ChunkShared {
  float queries[kHeads][kMaxHeadSize];
  union {  // Small enough for two blocks in the 100 KB of an sm_86.
    struct {
      PerHead<kHeads> scores[kLongestChunk];  // Then their exponentials.
      float bias_coefficients[kHeads][kMaxHeadSize];
    };
    float strand_sums[kChunkThreads * kValuePiece * kHeads];  // [strand][head][element]
    float2 merge_terms[kHeads][kLongestChunk];
  };
  uint32_t cache_indices[kLongestChunk];
  PerHead<kHeads> strand_masses[kChunkThreads / 2];
  PerHead<kHeads> warp_peaks[kChunkWarps];
  PerHead<kHeads> sink_masses;
  BlockReducer reducer;

  __device__ float peak(int head) const {
    float greatest = -INFINITY;
#pragma unroll
    for (int warp = 0; warp < kChunkWarps; ++warp) greatest = fmaxf(greatest, warp_peaks[warp].of[head]);
    return greatest;
  }
};

// Lanes share a key piece by piece; a lane past the head's last piece only takes part in the shuffles.
struct KeyLane {
  int lanes, piece, first_key, keys_per_sweep;

  __device__ explicit KeyLane(int head_size)
      : lanes(lanes_per_key(head_size)),
        piece(thread_index() & (lanes - 1)),
        first_key(thread_index() / lanes),
        keys_per_sweep(kChunkThreads / lanes) {}
};

// Sums each value over a key's lanes, in the order of reduce_lanes(). All of them go through each
// round of shuffles together, so the shuffles overlap.
template <int kHeads, int kCount>
__device__ void add_up_lanes(PerHead<kHeads> (&values)[kCount], int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (PerHead<kHeads>& per_head : values) {
#pragma unroll
      for (float& value : per_head.of) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  }
}

// This lane's piece of each head's query.
template <int kHeads>
class QueryPieces {
 public:
  __device__ QueryPieces(const float (&queries)[kHeads][kMaxHeadSize], int piece) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
#pragma unroll
      for (int j = 0; j < kPiece; ++j) pieces_[head][j] = queries[head][piece * kPiece + j];
    }
  }

  __device__ PerHead<kHeads> times(const Packed<kPiece>& packed) const {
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
__device__ void score_keys(ChunkShared<kHeads>& block, CacheRows keys, int size, float scale) {
  constexpr int kDepth = kBytesInFlight / sizeof(Packed<kPiece>);
  const KeyLane lane(keys.head_size);
  const bool has_piece = lane.piece * kPiece < keys.head_size;
  const int piece = has_piece ? lane.piece : 0;
  const QueryPieces<kHeads> queries(block.queries, piece);
  for (int base = 0; base < size; base += kDepth * lane.keys_per_sweep) {
    const auto position = [&](int i) { return base + i * lane.keys_per_sweep + lane.first_key; };
    Packed<kPiece> pieces[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) pieces[i] = keys.piece<kPiece>(min(position(i), size - 1), piece);
    pin_loads();
    PerHead<kHeads> products[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      products[i] = queries.times(pieces[i]);
#pragma unroll
      for (float& product : products[i].of) product = has_piece ? product : 0;
    }
    add_up_lanes(products, lane.lanes);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
#pragma unroll
      for (float& score : products[i].of) score *= scale;
      if (lane.piece == 0 && position(i) < size) block.scores[position(i)] = products[i];
    }
  }
}

// `rope_row` is that of the chunk's first position. The thread that wrote a score adds to it.
template <int kHeads>
__device__ void add_bias_shares(ChunkShared<kHeads>& block, const Attention& op, int rope_row, int size) {
  const KeyLane lane(op.cache.head_size);
  const int entries = 2 * op.rope.pairs;
  const float* angles = op.rope.table + int64_t{rope_row} * entries;
  for (int base = 0; base < size; base += lane.keys_per_sweep) {
    const int position = base + lane.first_key;
    const auto load = [&](int j) { return angles[min(position, size - 1) * entries + j]; };
    PerHead<kHeads> shares[1]{};
    for_each_loaded<kBytesInFlight / sizeof(float)>(lane.piece, lane.lanes, entries, load, [&](int j, float angle) {
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        shares[0].of[head] = fmaf(block.bias_coefficients[head][j], angle, shares[0].of[head]);
      }
    });
    add_up_lanes(shares, lane.lanes);
    if (lane.piece != 0 || position >= size) continue;
#pragma unroll
    for (int head = 0; head < kHeads; ++head) block.scores[position].of[head] += shares[0].of[head] * op.scale;
  }
}

// Replaces each score by exp(score - its head's peak). Begins and ends with a barrier.
template <int kHeads>
__device__ void exponentiate(ChunkShared<kHeads>& block, int size) {
  const int head = thread_index() % kHeads, first = thread_index() / kHeads;
  __syncthreads();
  float peak = -INFINITY;
  for (int i = first; i < size; i += kChunkThreads / kHeads) peak = fmaxf(peak, block.scores[i].of[head]);
#pragma unroll
  for (int distance = kHeads; distance < kWarp; distance *= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, distance));
  }
  if (lane_index() < kHeads) block.warp_peaks[warp_index()].of[head] = peak;
  __syncthreads();
  peak = block.peak(head);
  for (int i = first; i < size; i += kChunkThreads / kHeads) {
    block.scores[i].of[head] = expf(block.scores[i].of[head] - peak);
  }
  __syncthreads();
}

// Each thread adds up one piece of one strand, and leaves it in shared memory. Ends with a barrier.
template <int kHeads>
__device__ void weigh_values(ChunkShared<kHeads>& block, CacheRows values, int size) {
  constexpr int kDepth = kBytesInFlight / sizeof(Packed<kValuePiece>);
  const int pieces_per_value = values.head_size / kValuePiece, strands = count_strands(values.head_size);
  const int strand = thread_index() / pieces_per_value, piece = thread_index() % pieces_per_value;
  float sums[kHeads][kValuePiece]{};
  PerHead<kHeads> masses{};
  const auto load = [&](int position) { return values.piece<kValuePiece>(position, piece); };
  const auto add = [&](int position, const Packed<kValuePiece>& loaded) {
    const PerHead<kHeads> weights = block.scores[position];
    float value[kValuePiece];
    loaded.unpack(value);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      masses.of[head] += weights.of[head];
#pragma unroll
      for (int j = 0; j < kValuePiece; ++j) sums[head][j] = fmaf(weights.of[head], value[j], sums[head][j]);
    }
  };
  if (strand < strands) for_each_loaded<kDepth>(strand, strands, size, load, add);
  __syncthreads();  // The sums take the place of the scores.
  if (strand < strands) {
    if (piece == 0) block.strand_masses[strand] = masses;
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      const float* sum = sums[head];
      auto* target = reinterpret_cast<float4*>(block.strand_sums + (strand * kHeads + head) * values.head_size);
      target[2 * piece] = {sum[0], sum[1], sum[2], sum[3]}, target[2 * piece + 1] = {sum[4], sum[5], sum[6], sum[7]};
    }
  }
  __syncthreads();
}

template <int kHeads>
__device__ Totals add_up_strands(const ChunkShared<kHeads>& block, int head_size, int head, int j) {
  Totals totals{};
#pragma unroll 8
  for (int strand = 0; strand < count_strands(head_size); ++strand) {
    totals.sum += block.strand_sums[(strand * kHeads + head) * head_size + j];
    totals.mass += block.strand_masses[strand].of[head];
  }
  return totals;
}

}  // namespace orbitquant::gpu
