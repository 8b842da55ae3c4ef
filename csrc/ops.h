// The arguments of every op, shared by the CPU kernels, the CUDA kernels and the emulator.
//
// Each struct is filled from the Python op of the same name in kernels/, which checks shapes and
// types and holds the torch reference. A pointer marked "optional" may be null. Where a formula
// below decides an integer, every back end evaluates it as written, in float32, without fusing.
#pragma once

#include <cstdint>
#include <variant>

#ifdef __CUDACC__
#define ORBITQUANT_SHARED __host__ __device__ inline
#else
#define ORBITQUANT_SHARED inline
#endif

namespace orbitquant {

constexpr int kMaxDecodeRows = 8;
constexpr int kTileRows = 16;  // Matrices are padded to whole tiles of 16 x 64 weights.
constexpr int kTileColumns = 64;
constexpr int kGroupColumns = 32;
constexpr int kMaxWidth = 32768;  // Of a matrix row; keeps INT32 sums from overflowing.
constexpr int kMaxHeadSize = 512;
constexpr int kMaxKeySize = 256;  // Of a recurrent layer's state.
constexpr int kConvolutionTaps = 4;
constexpr int kMaxExperts = 1024;
constexpr int kMaxChosen = 32;  // Experts for one row.
constexpr int kMaxEndIds = 8;
constexpr int kMaxBiases = 1024;
constexpr int kPagePositions = 128;
constexpr int kTilePositions = 64;  // The units of attention's sums, counted from position 0.
constexpr int kSegmentPositions = 512;
constexpr int kQuarterPositions = kTilePositions / 4;
// Floor of a largest magnitude before it becomes a scale, so that 127 / peak stays finite.
constexpr float kLeastPeak = 0x1p-120f;

ORBITQUANT_SHARED constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
ORBITQUANT_SHARED constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

// A float32 table whose rows are contiguous and `stride` elements apart. Only 4-byte aligned.
struct Floats {
  float* data;
  int32_t rows, columns, stride;

  ORBITQUANT_SHARED float* operator[](int row) const { return data + int64_t{row} * stride; }
};

// One token on its way through the layers. Several rows may belong to one sequence, as all do in
// prefill. An inactive row's token, position and sequence may be out of range: nothing is read
// through them, and the row writes nothing to the cache.
struct Row {
  int32_t token, position;
  int32_t sequence;     // Whose cache it reads and writes.
  int32_t sampler;      // Draws from this row's logits, unless it is idle.
  int32_t rope_offset;  // Added to a position to index the RoPE table.
  int32_t active;
  int32_t draft_depth;  // How many of the tokens up to its own are draft tokens; see Scoring.
};

enum class Format : int32_t { codebook4, int8, int8_groups, bf16, codebook5, trellis4, trellis3 };

// level[n, k] = codebook[nibble[n, k]] + nibble[n, k - kTrellisLag], where a nibble before the first counts as 0.
// The nibbles of trellis3 are even, and four words of them are stored in three. See orbitquant/method/trellis.py.
ORBITQUANT_SHARED constexpr bool is_trellis(Format format) {
  return format == Format::trellis4 || format == Format::trellis3;
}
constexpr int kTrellisLag = 8;
constexpr int kTrellisSubsets = 4, kSubsetSize = 4;

// A weight of these formats has a nibble, which picks one of 16 levels. With codebook5 it has a sign bit as well.
ORBITQUANT_SHARED constexpr bool has_codebook(Format format) {
  return format == Format::codebook4 || format == Format::codebook5 || is_trellis(format);
}

// weight[n, k] = scales[n] * level[n, k], times group_scales[n / 16, k / 32, n % 16] if present.
// The levels lie tile by tile, in the back end's own order (orbitquant/formats/layouts.py).
struct Matrix {
  const void* data;
  const float* scales;           // [round_up(rows, 16)]
  const uint16_t* group_scales;  // BF16; only for int8_groups
  Format format;
  int32_t rows, columns;  // Before padding.
  // The level of each nibble: in -127..127 for codebook4, and in 1..127 for codebook5. A trellis's levels lie around 0
  // and within 127 of each other.
  int8_t codebook[16];
};

// Rows ready for a product: x[m, k] = scales[m] * values[m, k], zero from `columns` to the stride.
struct Activations {
  void* values;   // [rows, round_up(columns, 64)]: int8 in -127..127, or float32 for BF16 weights
  float* scales;  // [rows]; NaN or infinite if the row held such a value
  int32_t rows, columns;
};

// A per-channel multiplier and the RPBH rotation: z[j] = u[order[j]] * multiplier[j] + shift[j],
// then butterflies (a + b, a - b) at strides 1, 2, 4, ... within each block of z. Norm weights,
// channel scales and the rotation's signs are all folded into multiplier and shift.
struct Mixing {
  const int32_t* order;
  const float* multiplier;
  const float* shift;  // Optional; only with Norm::layer.
  int32_t block;       // A power of two that divides the width; 1 does not rotate.
  float block_scale;   // block^(-1/2)
  bool permutes;       // False if order[j] is j, so that a kernel need not read it.
};

// out[m, order[j]] = butterflies(level[token])[j] * (scales[token] * block_scale) * multiplier[j],
// which undoes the mixing of a table that is also the output head. Inactive rows get zeros.
struct Embed {
  const Row* rows;
  Matrix table;  // int8 or bf16
  Mixing mixing;
  const float* position_table;  // Optional [positions, width], added to the result.
  Floats out;
};

enum class Norm : int32_t { none, rms, layer };
enum class Quantizer : int32_t { none, absmax, codebook };

// Norm, mixing and quantization in one pass. Under Norm::rms, u = x and the factor
// rho = (mean(x^2) + eps)^(-1/2) goes into the row's scale. Under Norm::layer,
// u = (x - mean) * (variance + eps)^(-1/2) and rho = 1. With v = butterflies(z):
//
//   none      values = v * block_scale (float32); scale = rho
//   absmax    peak = max(max |v|, kLeastPeak); values = rint(v * (127 / peak));
//             scale = peak / 127 * block_scale * rho
//   codebook  z is first divided by |z| + quantizer_eps / rho; values = levels[the number of
//             boundaries below v * block_scale]; scale = |z| * rho * level_scale
//
// Sums that can move an integer (LayerNorm's, and the codebook quantizer's) are taken in float64
// and rounded to float32 at the end, so that their order does not show.
struct RmsQuant {
  Floats x;
  Norm norm;
  float eps;
  Mixing mixing;
  Quantizer quantizer;
  const float* boundaries;  // [level_count - 1]
  const int8_t* levels;     // [level_count], a power of two up to 256
  int32_t level_count;
  float level_scale, quantizer_eps;
  Activations out;
};

// out = ((accumulate ? out : 0) + norm(x) * weight + bias) * out_scale, for norms that feed no
// product directly. `out` may be `x`.
struct Normalize {
  Floats x;
  Norm norm;
  float eps;
  const float* weight;
  const float* bias;  // Optional.
  bool accumulate;
  float out_scale;
  Floats out;
};

enum class Activation : int32_t { none, silu, gelu, gelu_tanh };
enum class Combine : int32_t { store, add, multiply };

// y[m, n] = float(sum_k values[m, k] * level[n, k]) * (x.scales[m] * weight.scales[n]) + bias[n],
// then softcap * tanh(y / softcap) if softcap > 0, then the activation, then combined into out.
// Up to 8 rows this is the GEMV, above that the GEMM. A row's result never depends on the others.
//
// If gated, rows 0-7 of each tile are gates and rows 8-15 their partners:
// column 8 * tile + i of the result is activation(y[16 * tile + i]) * y[16 * tile + 8 + i].
struct Matmul {
  Activations x;
  Matrix weight;
  const float* bias;  // Optional [round_up(weight.rows, 16)].
  float softcap;
  Activation activation;
  bool gated;
  Combine combine;
  const uint8_t* wanted_tiles;  // Optional [x.rows, tiles]. A tile that no row wants may be skipped.
  Floats out;
};

// A run of `slots` whose choices all name one expert.
struct ExpertGroup {
  int32_t expert, begin, count;
};

// Which experts the rows go to. Choice j of row m has the slot m * chosen + j.
struct Routing {
  int32_t* choices;     // [rows, chosen], the best first
  float* weights;       // [rows, chosen]
  int32_t* slots;       // All of them, in order of their experts, and then of their numbers.
  ExpertGroup* groups;  // [group_count]: one for each expert that was chosen, in order, and then zeros.
  int32_t rows, chosen, experts, group_count;
};

// Each row chooses the experts with the highest logits; ties go to the lowest, and NaN counts as +inf.
// A weight is the expert's share of a softmax, times its scale.
struct Route {
  Floats logits;
  bool among_chosen;  // The softmax covers only the chosen experts.
  const float* expert_scales;
  Routing routing;
};

// A Matmul in which each slot has its own expert's matrix. An expert's weights are read once for all its slots.
struct ExpertMatmul {
  // Its weight is the first expert's, and the others follow in memory. It has no bias, and stores a row
  // for each slot. Its input has a row for each slot too, or else one for each of the routing's rows.
  Matmul product;
  Routing routing;

  ORBITQUANT_SHARED int input_of(int slot) const {
    return product.x.rows == routing.rows ? slot / routing.chosen : slot;
  }
  ORBITQUANT_SHARED int tiles_per_expert() const { return ceil_div(product.weight.rows, kTileRows); }
};

// out[m] = (accumulate ? out[m] : 0) + the sum over j, in order, of weights[m, j] * x[m * chosen + j],
// and then + sigmoid(shared_logits[m]) * shared[m], for an expert that every row goes to.
struct Blend {
  Floats x;
  Routing routing;
  Floats shared, shared_logits;  // Optional, together.
  bool accumulate;
  Floats out;
};

// out = x * sigmoid(gates), or with `silu` x * gates * sigmoid(gates).
struct Gate {
  Floats x, gates;
  bool silu;
  Floats out;
};

// What a recurrent op remembers, with the rows that advance it in their order. State s is
// that of sequence s, and counts as zero at position 0. An inactive row gets zeros and changes no state.
//
// A prompt's rows are consecutive positions of one sequence, whose state they replace. In a decode
// step, a row that follows another of its sequence may be a wrong draft. So it leaves its state in
// the spare state kMaxDecodeRows + its own number, for the host to take if the draft is accepted.
struct States {
  static constexpr int kZero = -1;
  const Row* rows;
  Floats table;
  bool is_prompt;
  const int32_t* places;  // Optional: the table's row for each state, so that taking a spare one copies nothing.

  ORBITQUANT_SHARED int source(int row) const {
    if (rows[row].position == 0) return kZero;
    const int before = previous(row);
    return target(before < 0 ? row : before);
  }
  ORBITQUANT_SHARED int target(int row) const {
    const int state = previous(row) < 0 ? rows[row].sequence : kMaxDecodeRows + row;
    return places ? places[state] : state;
  }

  // In a step, the row of the same sequence that this one follows. Otherwise -1.
  ORBITQUANT_SHARED int previous(int row) const {
    for (int other = is_prompt ? -1 : row - 1; other >= 0; --other) {
      if (rows[other].active && rows[other].sequence == rows[row].sequence) return other;
    }
    return -1;
  }
};

// Gives each row the x of the position before it. The state is the latest x. `out` may not be `x`.
struct Delay {
  States states;
  Floats x, out;

  // The whole op for one element, on every back end. Calls may run at once: whichever reads a state also writes it.
  ORBITQUANT_SHARED void pass_on(int row, int column) const {
    if (!states.rows[row].active) {
      out[row][column] = 0;
      return;
    }
    const int before = states.is_prompt ? row - 1 : states.previous(row);
    float& state = states.table[states.target(row)][column];
    if (before >= 0) out[row][column] = x[before][column];
    else out[row][column] = states.rows[row].position == 0 ? 0 : state;

    if (!states.is_prompt) state = x[row][column];
    else if (row == 0) state = x[x.rows - 1][column];
  }
};

// A causal convolution of each channel on its own: out = silu(bias + the sum over t of taps[t] * input[t]),
// where the last input is the row's own. The state is the inputs before it, [kConvolutionTaps - 1, channels].
// In a prompt, `out` may not be `x`.
struct Convolve {
  States states;
  Floats x;           // Its width is a multiple of 16.
  const float* taps;  // [kConvolutionTaps, channels]
  const float* bias;
  Floats out;
};

// Updates a matrix for each head, and reads it: Mamba-2, or with `strengths` the gated delta rule.
// With step = softplus(steps + step_bias), each value's column s of the matrix becomes
//
//   Mamba-2     s * exp(-rate * step) + k * (step * v)
//   delta rule  s' + k * (sigmoid(strength) * (v - k . s')), where s' = s * exp(-rate * step)
//
// and gives out = q . s + skip * v. The delta rule first divides q and k by (their sum of
// squares + 1e-6)^(1/2), and q by key_size^(1/2) too. The state is [heads, value_size, key_size].
struct Recur {
  States states;
  Floats queries, keys;  // A key head serves a run of heads.
  Floats values;
  Floats steps, strengths;  // A column for each head. The second is optional.
  const float *step_bias, *rates, *skips;
  int32_t key_size, value_size;  // Multiples of 16.
  Floats out;

  ORBITQUANT_SHARED int heads() const { return steps.columns; }
  ORBITQUANT_SHARED int first_key_of(int head) const { return head / (heads() * key_size / keys.columns) * key_size; }
};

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
struct Cache {
  void* keys;
  void* values;
  float* key_scales;  // Null for BF16.
  float* value_scales;
  const int32_t* page_table;  // Optional [sequences, table_stride].
  int32_t table_stride;
  int32_t capacity;                     // No row's position reaches it.
  int32_t heads, page_size, head_size;  // head_size is a multiple of 16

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
// That of a sum without terms. It is finite, so that two of them differ by zero and not by NaN.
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
  ORBITQUANT_SHARED float log2_scale() const { return scale * 1.44269504f; }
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

enum class Status : int32_t { idle, running, stopped, length, not_finite };

// One request's sampling settings and progress. If it is guided, its row's partner is the next
// row, which names an idle sampler.
struct Sampler {
  uint32_t key[2];
  float temperature;  // 0 takes the best score.
  float top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, guidance;
  int32_t guided;
  int32_t masked;  // Its rows' masks count.
  int32_t bias_count;
  int32_t full_head;       // All of its rows' logits are wanted, since the host reads them.
  int32_t top_k;           // 0 keeps all.
  int32_t least_kept;      // By top-p.
  int32_t penalty_window;  // 0: once per id in the history; else per occurrence in the last so many.
  int32_t allowed_begin, allowed_end;
  int32_t end_ids[kMaxEndIds];  // Padded with -1. Allowed from min_tokens on, banned before.
  int32_t min_tokens, max_tokens;
  int32_t step;            // Tokens drawn so far.
  int32_t history_length;  // Token i lies at history[i % ring_size].
  int32_t token;           // The latest one.
  Status status;

  ORBITQUANT_SHARED bool leads_a_pair() const { return status == Status::running && guided; }
  ORBITQUANT_SHARED int rows_per_token() const { return guided ? 2 : 1; }
  ORBITQUANT_SHARED bool penalizes_output() const { return presence_penalty != 0 || frequency_penalty != 0; }

  // Whether the best `tiles` tiles of coarse logits are enough for it.
  ORBITQUANT_SHARED bool keeps_few(int tiles) const {
    return !full_head && (temperature == 0 || (top_k > 0 && top_k <= tiles / 4));
  }

  ORBITQUANT_SHARED bool is_end_id(int id) const {
    bool found = false;
    for (const int end_id : end_ids) found |= id == end_id;
    return found;
  }
};

// What turns logits into scores, in this order:
//
//   guidance    neg + guidance * (pos - neg)
//   biases      are added
//   repetition  the penalty multiplies a negative score and divides any other
//   output      an id that has been drawn n > 0 times loses presence_penalty + frequency_penalty * n
//   bans        an id scores -inf unless the sampler and the row's mask both allow it
//
// A request's first row may be followed by rows with drafts of its next tokens, each
// with its partner if it is guided. Such a row is scored as if the drafts up to its own had been drawn.
struct Scoring {
  Floats logits;  // Column c is token first_id + c.
  int32_t first_id;
  Row* rows;
  Sampler* samplers;  // Only one request's rows name the same running one.
  int32_t* history;   // [samplers, ring_size]
  int32_t ring_size;
  const uint32_t* masks;  // [rows, mask_words], with a bit for each id from 0. Optional if no sampler is masked.
  int32_t mask_words;
  const int32_t* bias_ids;  // [samplers, kMaxBiases], none twice. Optional if no sampler has any.
  const float* bias_values;

  ORBITQUANT_SHARED Sampler& sampler_of(int row) const { return samplers[rows[row].sampler]; }
  ORBITQUANT_SHARED int32_t* history_of(int row) const { return history + int64_t{rows[row].sampler} * ring_size; }
  ORBITQUANT_SHARED const uint32_t* mask_of(int row) const { return masks + row * mask_words; }
  ORBITQUANT_SHARED int first_bias_of(int row) const { return rows[row].sampler * kMaxBiases; }
};

// A row's sampler and history as they would be if its draft tokens were accepted.
struct RowSampler : Sampler {
  const Row* row;
  const int32_t* ring;
  int32_t draft_depth, ring_size;

  ORBITQUANT_SHARED RowSampler(const Scoring& scoring, int index) : RowSampler(scoring, index, scoring.rows[index]) {}

  // `place` is a copy of that row.
  ORBITQUANT_SHARED RowSampler(const Scoring& scoring, int index, Row place)
      : Sampler(scoring.samplers[place.sampler]),
        row(scoring.rows + index),
        ring(scoring.history + int64_t{place.sampler} * scoring.ring_size),
        draft_depth(place.draft_depth),
        ring_size(scoring.ring_size) {
    step += draft_depth, history_length += draft_depth;
  }

  // The latest token has the age 0. Both places are worked out first, so that no branch stands before the load.
  ORBITQUANT_SHARED int32_t token_aged(int age) const {
    const int32_t* drafted = &row[-(age < draft_depth ? age : 0) * rows_per_token()].token;
    const int32_t* drawn = ring + uint32_t(history_length - 1 - age) % uint32_t(ring_size);
    return *(age < draft_depth ? drafted : drawn);
  }

  // How many of the latest tokens each kind of penalty counts.
  ORBITQUANT_SHARED int repetition_span() const {
    return repetition_penalty == 1 ? 0 : remembered(penalty_window > 0 ? penalty_window : history_length);
  }
  ORBITQUANT_SHARED int output_span() const { return penalizes_output() ? remembered(step) : 0; }

 private:
  ORBITQUANT_SHARED int remembered(int count) const {
    const int kept = history_length < ring_size ? history_length : ring_size;
    return count < kept ? count : kept;
  }
};

// Marks the tiles of the output head worth scoring exactly, given coarse logits that lack the
// mean row's logit (x . mean_row) and the softcap. A running row whose sampler keeps few tokens
// wants the `count` tiles with the best scores (ties and NaN included, tiles with no allowed id
// never); any other running row wants all. A partner wants what its leader does, and the remaining
// rows want nothing.
struct Candidates {
  Scoring scoring;
  Activations x;  // int8
  const float* mean_row;
  float softcap;
  int32_t count;
  uint8_t* wanted_tiles;  // [rows, tiles]
};

// Draws a token for each running row. With t = (score - best) / temperature: top-k drops scores
// below the k-th largest; top-p drops a token when the survivors with higher scores hold more than
// top_p of the survivors' mass and number at least least_kept; min-p drops t < ln(min_p). The token
// is argmax(t - ln e), ties to the lowest id. e is noise[id] if given, else -ln(u) with
// u = ((x >> 9) + 0.5) / 2^23 and x word id % 4 of Philox4x32-10(counter (id / 4, step, 0, 0), key).
struct Draw {
  Scoring scoring;
  int32_t* tokens;              // [rows]; -1 if an allowed score is NaN or +inf, or none is finite.
  const uint8_t* wanted_tiles;  // Optional [rows, tiles]; ids in other tiles are not allowed.
  const float* noise;           // Optional, indexed by token id.
};

// Accepts each running request's drawn tokens in order, for as long as the next row has drafted the
// last one. An accepted token joins the history and becomes the next input of the request's first
// row and its partner, one position on. An end id (first) or max_tokens ends the request and
// deactivates those two rows. So does a token of -1, which only sets the status to not_finite.
// The draft rows stay as they are, and must be set again.
struct Commit {
  Scoring scoring;
  const int32_t* tokens;

  // The whole op for one row, on every back end. Calls for different rows may run at once.
  ORBITQUANT_SHARED void advance(int first) const {
    Row* rows = scoring.rows;
    Sampler& sampler = scoring.sampler_of(first);
    if (rows[first].draft_depth || sampler.status != Status::running) return;
    const int stride = sampler.rows_per_token();
    int accepted = 0;
    for (int row = first; sampler.status == Status::running; row += stride) {
      const bool has_row = row < scoring.logits.rows && rows[row].draft_depth == accepted;
      if (accepted && !(has_row && rows[row].token == sampler.token)) break;
      if (tokens[row] < 0) {
        sampler.status = Status::not_finite;
        break;
      }
      ++accepted;
      sampler.token = scoring.history_of(first)[sampler.history_length++ % scoring.ring_size] = tokens[row];
      if (++sampler.step >= sampler.max_tokens) sampler.status = Status::length;
      if (sampler.is_end_id(sampler.token)) sampler.status = Status::stopped;
    }
    for (Row* row = rows + first; row < rows + first + stride; ++row) {
      if (accepted) row->token = sampler.token, row->position += accepted;
      if (sampler.status != Status::running) row->active = 0;
    }
  }
};

// Rotates each row, rounds it to the codebook with error feedback, and replaces it by what its codes stand for.
//
// Columns are rounded in the order of `sequence`, in groups of factors.columns. A group's rows of `factors` are a lower
// triangular L, whose L^T L is its Hessian. With e_i the error of step i, the loss is the sum over j of
// (sum over i <= j of L_ji e_i)^2, and step j takes the code that makes its own term smallest.
// Back ends take its sums in different orders, so they agree in their loss, and not in every code.
//
// With `subsets`, the codes are a trellis's, and `centroids` is its table; see trellis_search.h. A group is then a
// range of columns, in whose sequence each column follows the one kTrellisLag before it, if that is in the group too.
struct FeedbackRounding {
  Floats weights;
  const int32_t* places;              // Where the permutation puts each column.
  const float *multiplier, *inverse;  // For each column, before the butterflies and after those that undo them.
  int32_t block;
  const int32_t* sequence;
  Floats factors;
  const float *centroids, *boundaries;
  const int32_t* subsets;  // Optional [kTrellisSubsets, kSubsetSize] nibbles, in place of the boundaries.
  const float* choices;    // A row's scale is its norm times the one with the least loss, rounded to BF16.
  int32_t centroid_count, choice_count;
  uint8_t* codes;
  float* scales;
};

using Op = std::variant<Embed, RmsQuant, Normalize, Matmul, Route, ExpertMatmul, Blend, Gate, Delay, Convolve, Recur,
                        KvAppend, Attention, Candidates, Draw, Commit, FeedbackRounding>;

}  // namespace orbitquant
