// Q/K norm, RoPE and the write to the cache, a head at a time.

inline const float* rope_row(const Rope& rope, const Row& row, int position) {
  return rope.table + int64_t{position + row.rope_offset} * 2 * rope.pairs;
}

// Head number `head` of a projection with `heads` of them, normalized and turned.
inline void prepare_head(const KvAppend& op, const Row& row, const float* projection, int head, int heads,
                         const float* norm_weights, float* __restrict out) {
  const int size = op.cache.head_size, pairs = op.rope.pairs;
  const float* x = projection + head * size;
  std::copy_n(x, size, out);
  if (norm_weights) {
    const float rho =
        op.norm_across_heads ? inverse_rms(projection, heads * size, op.eps) : inverse_rms(x, size, op.eps);
    for (int i = 0; i < size; ++i) out[i] = out[i] * rho * norm_weights[head * size + i];
  }
  const float *cos = rope_row(op.rope, row, row.position), *sin = cos + pairs;
  for (int j = 0; j < pairs; ++j) {
    const float a = out[j], b = out[j + pairs];
    out[j] = a * cos[j] - b * sin[j];
    out[j + pairs] = b * cos[j] + a * sin[j];
  }
}

inline void store_head(const float* head, int size, int64_t index, void* elements, float* scales) {
  if (scales) {
    scales[index] = quantize_absmax(head, size, static_cast<int8_t*>(elements) + index * size);
  } else {
    uint16_t* stored = static_cast<uint16_t*>(elements) + index * size;
    for (int i = 0; i < size; ++i) stored[i] = to_bf16(head[i]);
  }
}

inline void run(const KvAppend& op, Team& team) {
  const Cache& cache = op.cache;
  const int size = cache.head_size, query_heads = op.queries.columns / size, group = query_heads / cache.heads;
  share_each(team, op.qkv.rows * cache.heads, grain_for((group + 2) * size), [&](int item) {
    const int index = item / cache.heads, head = item % cache.heads;
    const Row& row = op.rows[index];
    if (!row.active) return;
    const float *queries = op.qkv[index], *keys = queries + op.queries.columns;
    for (int query = head * group; query < (head + 1) * group; ++query) {
      prepare_head(op, row, queries, query, query_heads, op.query_norm, op.queries[index] + query * size);
    }
    for (int i = head * group * size; op.query_scales && i < (head + 1) * group * size; ++i) {
      op.queries[index][i] *= op.query_scales[row.position];
    }
    if (!op.stores()) return;

    alignas(64) float buffer[kMaxHeadSize];
    const int64_t place = cache.index(row.sequence, head, row.position);
    prepare_head(op, row, keys, head, cache.heads, op.key_norm, buffer);
    store_head(buffer, size, place, cache.keys, cache.key_scales);

    const float* value = keys + ((op.keys_as_values ? 0 : cache.heads) + head) * size;
    const float rho = op.norm_values ? inverse_rms(value, size, op.eps) : 1.0f;
    for (int i = 0; i < size; ++i) buffer[i] = value[i] * rho;
    store_head(buffer, size, place, cache.values, cache.value_scales);
  });
}
