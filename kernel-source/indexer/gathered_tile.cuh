// A warp's tile of the 16 blocks that a row has chosen, read from where they lie in an INT8 cache.
//
// Position i of a block lies in quarter i of the tile. So a lane's 16 positions are four whole blocks, and a block's
// values are one row of a tile's.
#pragma once

#include "int8-kv/tile.cuh"

namespace orbitquant::gpu {

constexpr int kTileBlocks = kTilePositions / kBlockPositions;

class GatheredTile {
 public:
  // In shared memory, for each warp: Cache::index() of each block's first position.
  struct alignas(16) Shared {
    uint32_t indices[kTileBlocks];
  };

  __device__ GatheredTile(const Int8AttentionArgs& args, Shared& own) : args_(args), indices_(own.indices) {}

  // Finds the blocks, and starts their keys and values on the way to L2. The last block stands in for those past it.
  __device__ void open(const Batch& batch, const QueryTable& table, int first_position) {
    const Attention& op = args_.op;
    const int block = lane_index() % kTileBlocks;
    const int last = (batch.positions.end - 1) / kBlockPositions * kBlockPositions;
    const int position = op.position_of(table.queries[0].row, min(first_position + block * kBlockPositions, last));
    if (lane_index() < kTileBlocks) indices_[block] = op.cache.index(batch.row.sequence, batch.head, position);
    __syncwarp();
#pragma unroll 1
    for (int i = 0; args_.prefetches_values && i < kTileBlocks; ++i) {
      prefetch_range(op.cache.indexed_key_level(indices_[i], 0), kBlockPositions * op.cache.head_size);
      prefetch_range(op.cache.indexed_value_level(indices_[i], 0), kBlockPositions * op.cache.head_size);
    }
  }

  // Four lanes read 64 bytes of a key at a time, so the queries' words are in their plain order.
  __device__ void score(TileScores& scores, const Batch&, QueryTable& table, const LaneQueries& queries, int) const {
    const Cache& cache = args_.op.cache;
    const int key_chunks = cache.head_size / 16;
    const auto* upper = reinterpret_cast<const uint4*>(table.words(args_, queries.slots[0]));
    const auto* lower = reinterpret_cast<const uint4*>(table.words(args_, queries.slots[1]));
    // The lane's keys are those of four blocks: one in the tile's first half, and two positions on, one in its second.
    const uint4* firsts[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t index = indices_[loaded_chunk() % 4 * 4 + i] + loaded_chunk() / 4;
      firsts[i] = static_cast<const uint4*>(cache.keys) + uint64_t{index} * uint32_t(key_chunks);
    }
    TileScores::Sums sums{};
#pragma unroll 1
    for (int chunk = lane_in_query(); chunk < round_up(key_chunks, 4); chunk += 4) {
      uint4 keys[2][4];
#pragma unroll
      for (int column = 0; column < 8; ++column) {
        const int side = column / 4, i = column % 4;
        // A chunk past the head's end is read from its last one, and meets zeros in the queries.
        keys[side][i] = firsts[i][2 * side * key_chunks + min(chunk, key_chunks - 1)];
      }
      pin_loads();
      const uint4 above = upper[chunk], below = lower[chunk];
#pragma unroll
      for (int column = 0; column < 8; ++column) {
        const uint4 key = keys[column / 4][column % 4];
        multiply_tile({above.x, above.y}, {below.x, below.y}, {key.x, key.y}, sums[column / 4][column % 4]);
        multiply_tile({above.z, above.w}, {below.z, below.w}, {key.z, key.w}, sums[column / 4][column % 4]);
      }
    }
    LaneNumbers key_scales;
    load_own(cache.key_scales, key_scales);
    scores.set(sums, key_scales, table, queries);
  }

  // What TileScores::weigh() and ValuePanel::load() ask of a tile.
  __device__ const GatheredTile& keys() const { return *this; }
  __device__ const GatheredTile& values() const { return *this; }
  __device__ static int offset_of(int quarter, int i) { return (4 * lane_in_query() + i) * kBlockPositions + quarter; }
  __device__ void load_value_scales(LaneNumbers& own) const { load_own(args_.op.cache.value_scales, own); }
  __device__ uint4 load_chunk(int i, int chunk) const {
    const Cache& cache = args_.op.cache;
    const uint64_t row = uint64_t{indices_[4 * lane_in_query() + i]} * uint32_t(cache.head_size / 16);
    return static_cast<const uint4*>(cache.values)[row + min(chunk, cache.head_size / 4 - 1)];
  }

 private:
  __device__ void load_own(const float* scales, LaneNumbers& own) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 block = *reinterpret_cast<const float4*>(scales + indices_[4 * lane_in_query() + i]);
      own[0][i] = block.x, own[1][i] = block.y, own[2][i] = block.z, own[3][i] = block.w;
    }
  }

  const Int8AttentionArgs& args_;
  uint32_t* const indices_;
};

}  // namespace orbitquant::gpu
