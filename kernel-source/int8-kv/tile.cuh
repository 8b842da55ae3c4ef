// What a warp does with one tile of the cache and 16 queries, on tensor cores. Every schedule runs this.
//
// Lane 4 * g + t has the queries g and g + 8, which are its two halves. Of each quarter of the tile it has the
// positions 4 * t to 4 * t + 3. A word of values holds one position of each quarter, so the lane's rounded weights
// are its operand of the second product as they stand, and nothing is ever transposed.
#pragma once

#include "int8-kv/queries.cuh"
#include "int8-kv/softmax.cuh"

namespace orbitquant::gpu {

constexpr int kKeyRowChunks = kTilePositions / 4;  // A chunk is four words, which one instruction loads.
constexpr int kPanelElements = 32;                 // Of a head: what one round of loads multiplies.

__device__ inline int lane_in_query() { return lane_index() % 4; }

// Which of eight chunks a lane loads. A product gives lane t the columns that lanes g = 2 * t and 2 * t + 1 brought:
//
//   g      0 1  2 3  4 5  6 7
//   chunk  0 4  1 5  2 6  3 7    so lane t gets the results for chunks t and t + 4.
__device__ inline int loaded_chunk() { return lane_index() / 8 + (lane_index() & 4); }

// A lane's two queries. Past the end of the batch it repeats the last one.
struct LaneQueries {
  int slots[2];
  Positions visible[2];
  bool has_second_half;  // For the whole warp. Without one, half of the softmax is saved.

  __device__ LaneQueries(const QueryTable& table, int first, int count) : has_second_half(first + 8 < count) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      slots[half] = min(first + lane_index() / 4 + 8 * half, count - 1);
      visible[half] = table.queries[slots[half]].visible;
    }
  }

  __device__ bool any_sees(int first_position) const {
    const auto meets = [&](int half) { return visible[half].meets(first_position, kTilePositions); };
    return __any_sync(kAllLanes, meets(0) || meets(1));
  }

  __device__ bool any_is_masked(int first_position) const {
    const auto covers = [&](int half) { return visible[half].covers(first_position, kTilePositions); };
    return __any_sync(kAllLanes, !covers(0) || !covers(1));
  }
};

// A number for each of a lane's positions: [quarter][position among its four].
using LaneNumbers = float[4][4];

__device__ inline int own_position(int quarter, int i) { return quarter * kQuarterPositions + 4 * lane_in_query() + i; }

template <typename Visit>
__device__ void for_each_position(Visit visit) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(quarter, i);
  }
}

__device__ inline void load_scales(const float4* scales, LaneNumbers& own) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const float4 four = scales[4 * quarter + lane_in_query()];
    own[quarter][0] = four.x, own[quarter][1] = four.y, own[quarter][2] = four.z, own[quarter][3] = four.w;
  }
}

// A tile's keys with all its scales, and its values, in global or in shared memory. Strides count chunks.
struct KeyTile {
  const uint4* chunks;
  int row_stride;
  const float4 *key_scales, *value_scales;

  __device__ static int offset_of(int quarter, int i) { return own_position(quarter, i); }
  __device__ void load_value_scales(LaneNumbers& own) const { load_scales(value_scales, own); }
};

struct ValueTile {
  const uint4* chunks;
  int row_stride, four_row_stride;
  int row_chunks;

  // From one of the lane's four rows. A chunk past the head's end is read from its last one.
  __device__ uint4 load_chunk(int i, int chunk) const {
    return chunks[lane_in_query() * four_row_stride + i * row_stride + min(chunk, row_chunks - 1)];
  }
};

__device__ inline uint32_t word_of(uint4 chunk, int i) {
  return i == 0 ? chunk.x : i == 1 ? chunk.y : i == 2 ? chunk.z : chunk.w;
}

// A tile's weights for a lane's two queries.
struct TileWeights {
  uint32_t levels[2][4];  // [half][position among its four], with a byte for each quarter
  float steps[2];
  Denominator denominators[2];
};

class TileScores {
 public:
  using Sums = Fragment<int32_t>[2][4];  // [the first or the last 32 positions][position among a chunk's four]

  // From global memory, kPanels of 2 keep 128 bytes a lane in flight.
  template <int kPanels>
  __device__ void multiply(const Int8AttentionArgs& args, QueryTable& table, const LaneQueries& queries, KeyTile keys) {
    const int rows = args.op.cache.head_size / 4;
    const auto* upper = reinterpret_cast<const uint2*>(table.words(args, queries.slots[0])) + lane_in_query();
    const auto* lower = reinterpret_cast<const uint2*>(table.words(args, queries.slots[1])) + lane_in_query();
    Sums sums{};
#pragma unroll 1
    for (int first = 0; first < rows; first += 8 * kPanels) {
      uint4 chunks[2 * kPanels][2];
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) {
        // A row past the head's end is read from its last one, and meets zeros in the queries.
        const uint4* row = keys.chunks + min(first + 4 * i + lane_in_query(), rows - 1) * keys.row_stride;
        chunks[i][0] = row[loaded_chunk()];
        chunks[i][1] = row[loaded_chunk() + 8];
      }
      if constexpr (kPanels > 1) pin_loads();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint2 upper_words = upper[first / 2 + 4 * panel], lower_words = lower[first / 2 + 4 * panel];
#pragma unroll
        for (int column = 0; column < 8; ++column) {
          const int side = column / 4, i = column % 4;
          const uint2 key{word_of(chunks[2 * panel][side], i), word_of(chunks[2 * panel + 1][side], i)};
          multiply_tile(upper_words, lower_words, key, sums[side][i]);
        }
      }
    }
    LaneNumbers key_scales;
    load_scales(keys.key_scales, key_scales);
    set(sums, key_scales, table, queries);
  }

  __device__ void set(const Sums& sums, const LaneNumbers& key_scales, QueryTable& table, const LaneQueries& queries) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float query_scale = table.scales[queries.slots[half]];
      for_each_position([&](int quarter, int i) {
        const int32_t sum = sums[quarter / 2][i].at[2 * half + quarter % 2];
        scores_[half][quarter][i] = float(sum) * key_scales[quarter][i] * query_scale;
      });
    }
  }

  // Adds the key bias's share, if there is one.
  __device__ void add_bias(const Int8AttentionArgs& args, QueryTable& table, const Batch& batch,
                           const LaneQueries& queries, int first_position) {
    if (!args.op.key_bias) return;
    const int entries = 2 * args.op.rope.pairs, positions = min(kTilePositions, batch.positions.end - first_position);
    const float* angles = args.op.rope.table + int64_t{batch.row.rope_offset + first_position} * entries;
    prefetch_lines(angles, positions * entries * sizeof(float));
    if (entries % 4) add_bias_in_runs<2, 2>(args, table, queries, angles, positions);
    else if (queries.has_second_half) add_bias_in_runs<4, 2>(args, table, queries, angles, positions);
    else add_bias_in_runs<4, 1>(args, table, queries, angles, positions);
  }

  template <typename Keys>
  __device__ TileWeights weigh(const LaneQueries& queries, const Keys& keys, int first_position) {
    const bool is_masked = queries.any_is_masked(first_position);
    TileWeights weights{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half && !queries.has_second_half) break;
      LaneNumbers value_scales;
      keys.load_value_scales(value_scales);
      if (is_masked) {
        for_each_position([&](int quarter, int i) {
          if (queries.visible[half].holds(first_position + keys.offset_of(quarter, i))) return;
          scores_[half][quarter][i] = -INFINITY;
          value_scales[quarter][i] = 0;
        });
      }
      weights.denominators[half] = exponentiate(scores_[half]);
      weights.steps[half] = round_weights(scores_[half], value_scales, weights.levels[half]);
    }
    return weights;
  }

 private:
  // `angles` has the RoPE table's rows for so many of the tile's positions. They are read kRun entries at a time.
  template <int kRun, int kHalves>
  __device__ void add_bias_in_runs(const Int8AttentionArgs& args, QueryTable& table, const LaneQueries& queries,
                                   const float* angles, int positions) {
    struct alignas(4 * kRun) Run {
      float of[kRun];
    };
    const int runs = 2 * args.op.rope.pairs / kRun;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      float shares[kHalves][4]{};
#pragma unroll 1
      for (int run = 0; run < runs; ++run) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Run angle =
              reinterpret_cast<const Run*>(angles)[min(own_position(quarter, i), positions - 1) * runs + run];
#pragma unroll
          for (int half = 0; half < kHalves; ++half) {
            const Run factor = reinterpret_cast<const Run*>(table.bias_factors(args, queries.slots[half]))[run];
#pragma unroll
            for (int j = 0; j < kRun; ++j) shares[half][i] = fmaf(angle.of[j], factor.of[j], shares[half][i]);
          }
        }
      }
#pragma unroll
      for (int at = 0; at < 4 * kHalves; ++at) {
        float& score = scores_[at / 4][quarter][at % 4];
        score = fmaf(shares[at / 4][at % 4], args.op.log2_scale(), score);
      }
    }
  }

  // Replaces each score by exp2(score - exponent).
  __device__ static Denominator exponentiate(LaneNumbers& scores) {
    float best = kLowestExponent;
    for_each_position([&](int quarter, int i) { best = fmaxf(best, scores[quarter][i]); });
    const float exponent = ceilf(reduce_lanes(best, Max{}, 4));
    for_each_position([&](int quarter, int i) { scores[quarter][i] = exp2_by_series(scores[quarter][i] - exponent); });
    const auto strand = [&](int i) { return (scores[0][i] + scores[2][i]) + (scores[1][i] + scores[3][i]); };
    return {exponent, reduce_lanes((strand(0) + strand(1)) + (strand(2) + strand(3)), Add{}, 4)};
  }

  // Returns the levels' step.
  __device__ static float round_weights(LaneNumbers& chances, const LaneNumbers& value_scales, uint32_t (&levels)[4]) {
    float peak = kLeastPeak;
    for_each_position([&](int quarter, int i) {
      chances[quarter][i] *= value_scales[quarter][i];
      peak = max_keeping_nan(peak, chances[quarter][i]);
    });
    peak = reduce_lanes(peak, [](float a, float b) { return max_keeping_nan(a, b); }, 4);
    const float levels_per_unit = 255 / peak;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Adding 2^23 leaves the level in the lowest byte.
      const auto level = [&](int quarter) {
        return __float_as_uint(fmaf(chances[quarter][i], levels_per_unit, 0x1p23f));
      };
      levels[i] = pack_low_bytes(level(0), level(1), level(2), level(3));
    }
    return peak * (1.0f / 255);
  }

  LaneNumbers scores_[2];
};

// A lane's operands for 32 elements of a tile's values.
class ValuePanel {
 public:
  // What a lane gets of the product: [half][side], for the chunk result_chunk(side) of the panel.
  struct Sums {
    float4 of[2][2];
  };

  __device__ static int result_chunk(int side) { return lane_in_query() + 4 * side; }

  // The sums of a chunk past the head's end are not used.
  template <typename Values>
  __device__ void load(const Values& values, int panel) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rows_[i] = values.load_chunk(i, 8 * panel + loaded_chunk());
  }

  __device__ Sums times(const TileWeights& weights) const {
    Fragment<int32_t> sums[4]{};  // For each word of a chunk.
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint2 upper{weights.levels[0][i], weights.levels[0][i + 1]};
      const uint2 lower{weights.levels[1][i], weights.levels[1][i + 1]};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        multiply_tile<uint8_t>(upper, lower, {word_of(rows_[i], word), word_of(rows_[i + 1], word)}, sums[word]);
      }
    }
    Sums result;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const auto sum = [&](int word) { return float(sums[word].at[at]); };
      result.of[at / 2][at % 2] = {sum(0), sum(1), sum(2), sum(3)};
    }
    return result;
  }

 private:
  uint4 rows_[4];
};

}  // namespace orbitquant::gpu
