// The KV cache, and attention over it.
#pragma once

#include "ops/common.h"

namespace orbitquant {

// Keys and values [pages, heads, page_size, head_size], as BF16 or as INT8 with scales
// [pages, heads, page_size]. Positions that a row does not attend to hold anything, NaN included.
//
// With a page table, page_size is kPagePositions. Without one, sequence s has the single page s, of
// any size. Either way, positions lie side by side up to the next multiple of kPagePositions.
//
// INT8 pages hold whole tiles. A tile is a table of 4-byte words, each with four terms of one sum, which is
// what CPUs and tensor cores both multiply:
//
//   keys    [head_size / 4][64]  word [w][p] has elements 4w to 4w + 3 of position p
//   values  [16][head_size]      word [p][j] has element j of positions p, p + 16, p + 32 and p + 48
//
// A layer with an indexer reads blocks of four positions, so in its INT8 pages each block lies in one piece:
//
//   keys    [4][head_size] bytes
//   values  [head_size] words    word j has element j of the four positions
struct Cache {
  void* keys;
  void* values;
  float* key_scales;  // Null for BF16.
  float* value_scales;
  const int32_t* page_table;  // Optional [sequences, table_stride].
  int32_t table_stride;
  int32_t capacity;                     // No row's position reaches it.
  int32_t heads, page_size, head_size;  // head_size is a multiple of 16
  bool is_indexed;

  // Index of a position's scale, below 2^32. Times head_size, it is that of its first element.
  ORBITQUANT_SHARED int64_t index(int sequence, int head, uint32_t position) const {
    const int page = page_table ? page_table[sequence * table_stride + position / kPagePositions] : sequence;
    return (int64_t{page} * heads + head) * page_size + (page_table ? position % kPagePositions : position);
  }

  // Where element j of the position with that index lies, in an INT8 cache.
  ORBITQUANT_SHARED int8_t* key_level(int64_t index, int j) const {
    const int place = index & (kTilePositions - 1);
    return static_cast<int8_t*>(keys) + (index - place) * head_size + (j / 4 * kTilePositions + place) * 4 + j % 4;
  }
  ORBITQUANT_SHARED int8_t* value_level(int64_t index, int j) const {
    const int place = index & (kTilePositions - 1);
    const int word = place % kQuarterPositions * head_size + j;
    return static_cast<int8_t*>(values) + (index - place) * head_size + word * 4 + place / kQuarterPositions;
  }
  ORBITQUANT_SHARED int8_t* indexed_key_level(int64_t index, int j) const {
    return static_cast<int8_t*>(keys) + index * head_size + j;
  }
  ORBITQUANT_SHARED int8_t* indexed_value_level(int64_t index, int j) const {
    const int place = index & (kBlockPositions - 1);
    return static_cast<int8_t*>(values) + (index - place) * head_size + j * kBlockPositions + place;
  }

  // Before keys and queries become INT8 they go through butterflies, as in Mixing, in blocks of this size.
  // That spreads their outliers, and multiplies their products by the block's size.
  ORBITQUANT_SHARED int rotation_block() const { return head_size & -head_size; }
};

// A row of `table` is cos then sin, `pairs` of each. Lane j < pairs turns with lane j + pairs:
// (a, b) -> (a cos - b sin, b cos + a sin). Later lanes pass through; pairs may be 0.
struct Rope {
  const float* table;
  int32_t pairs;
};

// Splits qkv = [queries | keys | values], applies the RMS norms and RoPE, writes the queries out
// and stores keys and values at each row's position. INT8 storage is per token and head, for keys after their
// rotation: peak = max(max |v|, kLeastPeak), rint(v * (127 / peak)), scale = peak / 127 (NaN stays NaN).
//
// A norm adds its squares by fma in 32 interleaved strands, and then adds neighbouring strands until one is left.
// An element becomes x * (rho * query scale) * weight.
struct KvAppend {
  const Row* rows;
  Floats qkv;
  const float* query_norm;  // Optional [query heads * head_size].
  const float* key_norm;    // Optional [cache.heads * head_size].
  bool norm_across_heads;   // One mean over the whole projection, instead of one per head.
  bool norm_values;         // Per head, without weights.
  bool keys_as_values;      // qkv has no third part; values start from the raw keys.
  float eps;
  Rope rope;
  const float* query_scales;  // Optional: a factor for the queries of each position.
  Cache cache;
  Floats queries;

  // Otherwise qkv has only queries, since the layer reads another's cache.
  ORBITQUANT_SHARED bool stores() const { return qkv.columns > queries.columns; }
};

enum class AttentionSchedule : int32_t { ordered, subwarp };

// exp2(x) for x <= 0, within 3e-6: raise x to -127 at least, keeping NaN; r = x + kExponentRounder; evaluate these
// terms by fma at x - (r - kExponentRounder); multiply by the float whose bits are r's shifted left by 23.
// It is exact for whole numbers, and 0 from -127 down.
constexpr float kExponentRounder = 0x1.8p23f + 127;
struct Exp2Terms {
  static constexpr float k4 = 0.009582853f, k3 = 0.055906426f, k2 = 0.24024099f, k1 = 0.6931242f, k0 = 1.0f;
};
constexpr float kLog2E = 1.44269504f;
// The exponent of a sum without terms. It is finite, so that two of them differ by zero and not by NaN.
constexpr float kLowestExponent = -0x1.fffffep127f;

// One query per row and head over positions (position - window, position]; window 0 means all.
// Query head h reads cache head h / (query heads / cache.heads). Inactive rows get zeros.
//
// Over an INT8 cache every back end gives the same bits, whatever its schedule. The query is rotated and
// quantized as a key is. Then, for each tile:
//
//   s = float(q . k) * key scale * (query scale * integer_scale())   -inf where the key is masked
//   m = max(ceil(max s), kLowestExponent);  p = exp2(s - m)
//   mass = the sum of p: add the tile's halves, then the halves of that, then neighbours until one is left
//   w = p * value scale, or 0 where masked;  peak = max(max w, kLeastPeak), or NaN if any w is
//   sums = float(rint(w * (255 / peak)) . v), where only rint rounds;  step = peak * (1 / 255)
//
// Tiles are added in order within a segment, and then segments in order, with a step of 1. To add (m, mass, sums)
// to the totals (M, Mass, Sums), which start at (kLowestExponent, 0, 0):
//
//   raised = max(M, m);  earlier = exp2(M - raised);  own = exp2(m - raised);  M = raised
//   Mass = fma(mass, own, Mass * earlier);  Sums = fma(sums, step * own, Sums * earlier)
//
// The result is Sums * (1 / Mass). A tile in which the query sees nothing changes no total, and may be skipped.
//
// A sink is a score without a value. It is added last, as a tile with only s = sink * kLog2E and no sums, and the
// result is then Sums * (earlier / Mass).
//
// With `chosen`, a row sees only the positions of the blocks in its list. All of the above then holds for those,
// counted from 0 as if they had no gaps, except that a tile has position i of its block b at place 16 * i + b.
//
// A large key bias would swamp an INT8 key, so keys are stored without it and its share of the
// score, q . rope(bias, p), is added here. That is one more dot product, of the RoPE table's row
// with bias_factor(); lanes that do not turn add the same to every score. It can be a thousand times the rest, so
// it stays in float32: its terms are added in order by fma, and s = fma(that, log2_scale(), s).
struct Attention {
  const Row* rows;
  Floats queries;
  Cache cache;
  float scale;
  int32_t window;
  int32_t first_key;  // No later row sees the positions before it.
  // Optional [rows], only in a prompt: the last position that each row sees, from its own to the last row's.
  const int32_t* last_keys;
  const float* key_bias;  // Optional [cache.heads * head_size].
  const float* sinks;     // Optional [query heads].
  // From ChooseBlocks, if and only if the cache is indexed. There is then no window, no last_keys and no key bias.
  const int32_t* chosen;
  int32_t most_chosen;
  Rope rope;
  Floats out;
  // Only CUDA, whose planner cannot read the rows, needs these three.
  AttentionSchedule layout;
  bool is_prompt;  // The rows are active, and consecutive positions of one sequence.
  int32_t reach;   // No row's position reaches it.

  ORBITQUANT_SHARED int group() const { return queries.columns / (cache.heads * cache.head_size); }
  ORBITQUANT_SHARED int first_visible(int position) const {
    const int first = window && position + 1 - window > first_key ? position + 1 - window : first_key;
    return first < position ? first : position;
  }
  ORBITQUANT_SHARED int last_visible(int row) const { return last_keys ? last_keys[row] : rows[row].position; }

  // The same, counting only the positions of chosen blocks, if there is a choice. position_of() undoes that.
  ORBITQUANT_SHARED int first_counted(int row) const {
    // With a choice, only block 0 can hold hidden positions. A list rises, so that block is its first or is not in it.
    const bool skips_block_0 = chosen && chosen_by(row)[0] != 0;
    return skips_block_0 ? 0 : first_visible(rows[row].position);
  }
  ORBITQUANT_SHARED int last_counted(int row) const {
    const int skipped = (rows[row].position + 1) / kBlockPositions - most_chosen;
    return last_visible(row) - (chosen && skipped > 0 ? skipped * kBlockPositions : 0);
  }
  ORBITQUANT_SHARED int most_counted(int positions) const {
    const int most = (most_chosen + 1) * kBlockPositions - 1;
    return chosen && most < positions ? most : positions;
  }
  ORBITQUANT_SHARED int position_of(int row, int counted) const {
    return chosen ? chosen_by(row)[counted / kBlockPositions] * kBlockPositions + counted % kBlockPositions : counted;
  }
  ORBITQUANT_SHARED const int32_t* chosen_by(int row) const { return chosen + int64_t{row} * (most_chosen + 1); }

  ORBITQUANT_SHARED float log2_scale() const { return scale * kLog2E; }
  ORBITQUANT_SHARED float integer_scale() const { return log2_scale() / float(cache.rotation_block()); }

  // Entry j of (q_a b_a + q_b b_b | q_b b_a - q_a b_b), for a query that reads this cache head.
  template <typename Query>
  ORBITQUANT_SHARED float bias_factor(const Query& query, int head, int j) const {
    const float* bias = key_bias + head * cache.head_size;
    const int a = j < rope.pairs ? j : j - rope.pairs;
    const int b = a + rope.pairs;
    return j < rope.pairs ? query[a] * bias[a] + query[b] * bias[b] : query[b] * bias[a] - query[a] * bias[b];
  }
};

}  // namespace orbitquant
