// The quantities that fix the order of summation over a BF16 cache. They depend on the row's own position,
// the window and the head size: not on the capacity, other rows or the GPU.
#pragma once

#include "common/numbers.cuh"

namespace orbitquant::gpu {

constexpr int kPiece = 16;  // Elements of a key that one lane multiplies.
constexpr int kValuePiece = 8;
constexpr int kChunkThreads = 256;
constexpr int kUsualChunks = 32;  // With 8 cache heads, two blocks for each of an H100's multiprocessors.
constexpr int kLongestChunk = 1024;

// The lanes that share a key: a power of two, so that they can add up by shuffles.
ORBITQUANT_SHARED int lanes_per_key(int head_size) {
  int lanes = 1;
  while (lanes * kPiece < head_size) lanes *= 2;
  return lanes;
}

// A chunk's values are added up in this many interleaved strands.
ORBITQUANT_SHARED int count_strands(int head_size) { return kChunkThreads / (head_size / kValuePiece); }

// What a block reads in one round trip; a shorter chunk would only add work to the merge.
ORBITQUANT_SHARED int shortest_chunk(int head_size) { return head_size <= 64 ? 256 : 128; }

// The positions that a row sees, cut into equal chunks and a last, shorter one.
struct Chunks {
  int first, visible, length, count;

  // An inactive row gets one chunk.
  __device__ Chunks(const Attention& op, int row) {
    first = op.rows[row].active ? op.first_counted(row) : 0;
    visible = op.rows[row].active ? op.last_counted(row) + 1 - first : 1;
    const int even_share = round_up(ceil_div(visible, kUsualChunks), 32);
    length = min(max(even_share, shortest_chunk(op.cache.head_size)), kLongestChunk);
    count = ceil_div(visible, length);
  }

  __device__ int begin(int chunk) const { return first + chunk * length; }
  __device__ int size(int chunk) const { return min(length, visible - chunk * length); }

  // No position in the cache gives a greater count.
  static int most(const Attention& op) {
    const int visible = op.window > 0 ? std::min(op.cache.capacity, op.window) : op.most_counted(op.cache.capacity);
    const int usual = std::min(kUsualChunks, ceil_div(visible, shortest_chunk(op.cache.head_size)));
    return std::max(usual, ceil_div(visible, kLongestChunk));
  }
};

}  // namespace orbitquant::gpu
