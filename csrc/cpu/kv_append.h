// Q/K norm, RoPE and the write to the cache, a head at a time.

inline const float* rope_row(const Rope& rope, const Row& row, int position) {
  return rope.table + int64_t{position + row.rope_offset} * 2 * rope.pairs;
}

// In the order of a GPU's warp, so that both fill the cache with the same bits.
inline float inverse_rms_of_heads(const float* x, int count, float eps) {
  constexpr int kWarpLanes = 32;
  alignas(64) float strands[kWarpLanes] = {};
  for (int i = 0; i < count; i += kLanes) {
    float* sums = strands + i % kWarpLanes;
    store(sums, fma(load(x + i), load(x + i), load(sums)));
  }
  UNROLL for (int left = kWarpLanes / 2; left; left /= 2) {
    UNROLL for (int i = 0; i < left; ++i) strands[i] = strands[2 * i] + strands[2 * i + 1];
  }
  return 1 / std::sqrt(strands[0] / float(count) + eps);
}

// Applies RoPE, by a row of its table.
INLINE void turn(float* __restrict head, const float* angles, int pairs) {
  const float *cos = angles, *sin = angles + pairs;
  for (int j = 0; j < pairs; ++j) {
    const float a = head[j], b = head[j + pairs];
    head[j] = a * cos[j] - b * sin[j];
    head[j + pairs] = b * cos[j] + a * sin[j];
  }
}

// Head number `head` of a projection with `heads` of them: normalized, multiplied by `factor`, and turned.
inline void prepare_head(const KvAppend& op, const Row& row, const float* projection, int head, int heads,
                         const float* norm_weights, float factor, float* __restrict out) {
  const int size = op.cache.head_size;
  const float* x = projection + head * size;
  if (norm_weights) {
    const bool across = op.norm_across_heads;
    factor *= inverse_rms_of_heads(across ? projection : x, across ? heads * size : size, op.eps);
    for (int i = 0; i < size; ++i) out[i] = x[i] * factor * norm_weights[head * size + i];
  } else {
    for (int i = 0; i < size; ++i) out[i] = x[i] * factor;
  }
  turn(out, rope_row(op.rope, row, row.position), op.rope.pairs);
}

// Makes a key or a query INT8, and returns its scale.
inline float rotate_and_quantize(const Cache& cache, const float* head, int8_t* levels) {
  alignas(64) float rotated[kMaxHeadSize];
  std::copy_n(head, cache.head_size, rotated);
  butterflies(rotated, cache.head_size, cache.rotation_block());
  return quantize_absmax(rotated, cache.head_size, levels);
}

inline void store_as_int8(const Cache& cache, int64_t index, const float* key, const float* value) {
  const int size = cache.head_size;
  alignas(64) int8_t levels[kMaxHeadSize];
  cache.key_scales[index] = rotate_and_quantize(cache, key, levels);
  if (cache.is_indexed) {
    std::copy_n(levels, size, cache.indexed_key_level(index, 0));
  } else {
    int8_t* words = cache.key_level(index, 0);
    for (int j = 0; j < size; j += 4) std::memcpy(words + j * kTilePositions, levels + j, 4);
  }
  cache.value_scales[index] = quantize_absmax(value, size, levels);
  int8_t* bytes = cache.is_indexed ? cache.indexed_value_level(index, 0) : cache.value_level(index, 0);
  for (int j = 0; j < size; ++j) bytes[4 * j] = levels[j];
}

inline void store_as_bf16(const float* head, int size, int64_t index, void* table) {
  uint16_t* stored = static_cast<uint16_t*>(table) + index * size;
  for (int i = 0; i < size; ++i) stored[i] = to_bf16(head[i]);
}

inline void run(const KvAppend& op, Team& team) {
  const Cache& cache = op.cache;
  const int size = cache.head_size, query_heads = op.queries.columns / size, group = query_heads / cache.heads;
  share_each(team, op.qkv.rows * cache.heads, grain_for((group + 2) * size), [&](int item) {
    const int index = item / cache.heads, head = item % cache.heads;
    const Row& row = op.rows[index];
    if (!row.active) return;
    const float *queries = op.qkv[index], *keys = queries + op.queries.columns;
    const float query_scale = op.query_scales ? op.query_scales[row.position] : 1.0f;
    for (int query = head * group; query < (head + 1) * group; ++query) {
      prepare_head(op, row, queries, query, query_heads, op.query_norm, query_scale, op.queries[index] + query * size);
    }
    if (!op.stores()) return;

    alignas(64) float key[kMaxHeadSize], value[kMaxHeadSize];
    prepare_head(op, row, keys, head, cache.heads, op.key_norm, 1.0f, key);
    const float* raw_value = keys + ((op.keys_as_values ? 0 : cache.heads) + head) * size;
    const float rho = op.norm_values ? inverse_rms_of_heads(raw_value, size, op.eps) : 1.0f;
    for (int i = 0; i < size; ++i) value[i] = raw_value[i] * rho;

    const int64_t place = cache.index(row.sequence, head, row.position);
    if (cache.key_scales) return store_as_int8(cache, place, key, value);
    store_as_bf16(key, size, place, cache.keys);
    store_as_bf16(value, size, place, cache.values);
  });
}
