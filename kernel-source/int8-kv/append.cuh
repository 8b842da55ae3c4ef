// KvAppend for one head, by one warp. The kernel of that name and the fused attention both run this.
#pragma once

#include "int8-kv/head_levels.cuh"

namespace orbitquant::gpu {

// Calls use(j, load(j)) for this lane's share of a head. A head of up to 128 waits for memory once.
template <typename Load, typename Use>
__device__ void for_each_in_head(int size, Load load, Use use) {
  for_each_loaded<4>(lane_index(), kWarp, size, load, use);
}

// An active row's row of the table.
__device__ inline const float* rope_row(const Rope& rope, Row row) {
  return rope.table + int64_t{row.position + row.rope_offset} * 2 * rope.pairs;
}

// One head's vector after its norm and RoPE. Elements are worked out on demand, from L1.
class HeadVector {
 public:
  // A head that needs neither.
  __device__ explicit HeadVector(const float* raw) : raw_(raw) {}

  // A head of an indexer.
  __device__ HeadVector(const float* raw, int size, const float* weights, float eps, const float* angles, int pairs)
      : raw_(raw), weights_(weights), angles_(angles), factor_(inverse_rms(raw, size, eps)), pairs_(pairs) {}

  __device__ static HeadVector query(const KvAppend& op, int row, int head) {
    HeadVector vector(op, row, 0, op.queries.columns, head, op.query_norm);
    if (op.query_scales && op.rows[row].active) vector.factor_ *= op.query_scales[op.rows[row].position];
    return vector;
  }

  __device__ static HeadVector key(const KvAppend& op, int row, int head) {
    return HeadVector(op, row, op.queries.columns, op.cache.heads * op.cache.head_size, head, op.key_norm);
  }

  __device__ static HeadVector value(const KvAppend& op, int row, int head) {
    const int size = op.cache.head_size;
    HeadVector vector(op.qkv[row] + op.qkv.columns - (op.cache.heads - head) * size);  // Always the last part.
    if (op.norm_values) vector.factor_ = inverse_rms(vector.raw_, size, op.eps);
    return vector;
  }

  // Without a branch, so that the reads of several elements are in flight together.
  __device__ float operator[](int j) const {
    const bool turns = j < 2 * pairs_, is_first = j < pairs_;
    const int pair = is_first ? j : j - pairs_;
    const float cos = turns ? angles_[pair] : 0, sin = turns ? angles_[pair + pairs_] : 0;
    const float own = normalized(j), other = normalized(is_first ? j + pairs_ : pair);
    return turns ? own * cos + other * (is_first ? -sin : sin) : own;
  }

 private:
  // A head of the projection that fills columns [begin, begin + width) of qkv.
  __device__ HeadVector(const KvAppend& op, int row, int begin, int width, int head, const float* weights) {
    const int size = op.cache.head_size;
    const Row place = op.rows[row];
    raw_ = op.qkv[row] + begin + head * size;
    pairs_ = op.rope.pairs;
    angles_ = op.rope.table + (place.active ? int64_t{place.position + place.rope_offset} * 2 * pairs_ : 0);
    if (!weights) return;
    weights_ = weights + head * size;
    const bool across = op.norm_across_heads;
    factor_ = inverse_rms(across ? op.qkv[row] + begin : raw_, across ? width : size, op.eps);
  }

  __device__ static float inverse_rms(const float* x, int count, float eps) {
    float squares = 0;
    const auto add_square = [&](int, float value) { squares = fmaf(value, value, squares); };
    for_each_in_head(count, [&](int j) { return x[j]; }, add_square);
    return 1 / sqrtf(reduce_lanes(squares, Add{}) / count + eps);
  }

  __device__ float normalized(int j) const { return raw_[j] * factor_ * (weights_ ? weights_[j] : 1); }

  const float *raw_, *weights_ = nullptr, *angles_ = nullptr;
  float factor_ = 1;
  int pairs_ = 0;
};

template <typename Use>
__device__ void for_each_element(const HeadVector& vector, int size, Use use) {
  for_each_in_head(size, [&](int j) { return vector[j]; }, use);
}

// Stores an active row's key or value for one head. No attention over an indexed cache does this itself.
__device__ inline void append_head(const KvAppend& op, int row, int head, bool is_value, bool is_indexed = false) {
  const Cache& cache = op.cache;
  const int size = cache.head_size;
  const int64_t index = cache.index(op.rows[row].sequence, head, op.rows[row].position);
  const HeadVector vector = is_value ? HeadVector::value(op, row, head) : HeadVector::key(op, row, head);
  if (!cache.key_scales) {
    uint16_t* stored = static_cast<uint16_t*>(is_value ? cache.values : cache.keys) + index * size;
    return for_each_element(vector, size, [&](int j, float element) { stored[j] = to_bf16(element); });
  }
  HeadLevels levels(vector, size);
  if (!is_value) levels.rotate(cache.rotation_block());
  const float scale = levels.quantize([&](int word, uint32_t four) {
    if (4 * word >= size) return;
    if (is_value) {
      int8_t* first = is_indexed ? cache.indexed_value_level(index, 4 * word) : cache.value_level(index, 4 * word);
#pragma unroll
      for (int i = 0; i < 4; ++i) first[4 * i] = int8_t(four >> 8 * i);
    } else {
      int8_t* first = is_indexed ? cache.indexed_key_level(index, 4 * word) : cache.key_level(index, 4 * word);
      *reinterpret_cast<uint32_t*>(first) = four;
    }
  });
  if (lane_index() == 0) (is_value ? cache.value_scales : cache.key_scales)[index] = scale;
}

// By a warp: the constants that an active row's query and key will need. A step reads each once, so none is in L2.
__device__ inline void prefetch_head_constants(const KvAppend& op, Row row, int query_head, int cache_head) {
  const int size = op.cache.head_size, angles = 2 * op.rope.pairs;
  const auto prefetch = [](const float* table, int64_t first, int count) {
    if (table) prefetch_lines(table + first, count * sizeof(float));
  };
  prefetch(op.rope.table, int64_t{row.position + row.rope_offset} * angles, angles);
  prefetch(op.query_norm, query_head * size, size);
  prefetch(op.key_norm, cache_head * size, size);
}

inline void require_supported(const Cache& cache) {
  if (cache.head_size % 16 || cache.head_size > kMaxHeadSize) {
    throw std::invalid_argument("the head size is " + std::to_string(cache.head_size) +
                                "; the kernels take multiples of 16 up to 512");
  }
  require_aligned(cache.keys, "the keys");
  require_aligned(cache.values, "the values");
}

}  // namespace orbitquant::gpu
