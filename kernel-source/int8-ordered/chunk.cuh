// One block's attention over one chunk, for up to kHeads query heads that share each read of the cache.
//
// All of the chunk's scores come first and wait in shared memory. Nothing is ever rescaled, and the
// queries have left the registers before the sums of values need them.
#pragma once

#include "common/collectives.cuh"
#include "int8-ordered/elements.cuh"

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
  PerHead<kHeads> strand_masses[kChunkThreads / 2];
  PerHead<kHeads> warp_peaks[kChunkWarps];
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

// Queries is ExactQueries or Int8Queries: this lane's piece of each head's query.
template <typename Queries, int kHeads = Queries::kHeads, typename Element = typename Queries::Element>
__device__ void score_keys(ChunkShared<kHeads>& block, CacheRows<Element> keys, int size, float scale) {
  constexpr int kDepth = kBytesInFlight / sizeof(Packed<Element, kPiece>);
  const KeyLane lane(keys.head_size);
  const bool has_piece = lane.piece * kPiece < keys.head_size;
  const int piece = has_piece ? lane.piece : 0;
  const Queries queries(block.queries, piece);
  for (int base = 0; base < size; base += kDepth * lane.keys_per_sweep) {
    Packed<Element, kPiece> pieces[kDepth];
    float scales[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int position = min(base + i * lane.keys_per_sweep + lane.first_key, size - 1);
      pieces[i] = keys.template piece<kPiece>(position, piece), scales[i] = keys.scale(position);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (base + i * lane.keys_per_sweep >= size) break;
      PerHead<kHeads> scores = queries.times(pieces[i]);
#pragma unroll
      for (float& score : scores.of) score = reduce_lanes(has_piece ? score : 0, Add{}, lane.lanes) * scales[i] * scale;
      const int position = base + i * lane.keys_per_sweep + lane.first_key;
      if (lane.piece == 0 && position < size) block.scores[position] = scores;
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
    float parts[kHeads]{};
#pragma unroll 8
    for (int j = lane.piece; j < entries; j += lane.lanes) {
      const float angle = angles[min(position, size - 1) * entries + j];
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        parts[head] = fmaf(block.bias_coefficients[head][j], angle, parts[head]);
      }
    }
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      const float share = reduce_lanes(parts[head], Add{}, lane.lanes) * op.scale;
      if (lane.piece == 0 && position < size) block.scores[position].of[head] += share;
    }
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
template <int kHeads, typename Element>
__device__ void weigh_values(ChunkShared<kHeads>& block, CacheRows<Element> values, int size) {
  constexpr int kDepth = kBytesInFlight / sizeof(Packed<Element, kValuePiece>);
  const int pieces_per_value = values.head_size / kValuePiece, strands = count_strands(values.head_size);
  const int strand = thread_index() / pieces_per_value, piece = thread_index() % pieces_per_value;
  float sums[kHeads][kValuePiece]{};
  PerHead<kHeads> masses{};
  for (int first = strand; first < size && strand < strands; first += kDepth * strands) {
    Packed<Element, kValuePiece> pieces[kDepth];
    float scales[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int position = min(first + i * strands, size - 1);
      pieces[i] = values.template piece<kValuePiece>(position, piece), scales[i] = values.scale(position);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i * strands >= size) break;
      const PerHead<kHeads> weights = block.scores[first + i * strands];
      float value[kValuePiece];
      pieces[i].unpack(value);
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        masses.of[head] += weights.of[head];
        const float weight = weights.of[head] * scales[i];
#pragma unroll
        for (int j = 0; j < kValuePiece; ++j) sums[head][j] = fmaf(weight, value[j], sums[head][j]);
      }
    }
  }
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
