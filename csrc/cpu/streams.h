// The ops of hyper-connections: Inject, Merge and Recall. An item of work is one stream of one row.

// In 16 strands, so that its bits do not depend on the width of a vector. `count` is a multiple of 16.
inline float dot_in_strands(const float* a, const float* b, int count) {
  Strands sums = {};
  for (int first = 0; first < count; first += kStrands) {
    UNROLL for (int v = 0, i = first; v < kStrandVectors; ++v, i += kLanes) {
      sums[v] = fma(load(a + i), load(b + i), sums[v]);
    }
  }
  return sum_strands(sums);
}

// `out` may be `x`.
inline void normalize_stream(const float* x, const float* weight, int width, float eps, float* out) {
  const float factor = 1 / std::sqrt(dot_in_strands(x, x, width) / float(width) + eps);
  for (int i = 0; i < width; i += kLanes) store(out + i, load(x + i) * factor * load(weight + i));
}

inline void inject_into(const Inject& op, int row, int index) {
  const int width = op.width(), first = index * width;
  float* stream = op.streams[row] + first;
  if (op.update.data) {
    const Reals gate = splat(op.gates.data ? 2 * sigmoid(op.gate_logit(row, index)) : 1.0f);
    for (int i = 0; i < width; i += kLanes) {
      store(stream + i, fma(load(op.update[row] + i), gate, op.starts ? Reals{} : load(stream + i)));
    }
  }
  float* normalized = op.normalized[row] + first;
  normalize_stream(stream, op.weight + first, width, op.eps, normalized);
  for (int gate = 0; op.gate_weights && gate < op.count; ++gate) {
    const float* weights = op.gate_weights + gate * op.streams.columns + first;
    op.next_gates[row][gate * op.count + index] = dot_in_strands(normalized, weights, width);
  }
}

inline void run(const Inject& op, Team& team) {
  share_each(team, op.streams.rows * op.count, grain_for(op.width()),
             [&](int item) { inject_into(op, item / op.count, item % op.count); });
}

inline void run(const Merge& op, Team& team) {
  const int width = op.out.columns;
  share_each(team, op.out.rows, grain_for(op.normalized.columns), [&](int row) {
    for (int i = 0; i < width; i += kLanes) {
      Reals sum{};
      for (int j = i; j < op.normalized.columns; j += width) {
        sum = fma(sigmoid(load(op.logits[row] + j)), load(op.normalized[row] + j), sum);
      }
      store(op.out[row] + i, sum * (1.0f / float(op.count())));
    }
  });
}

inline void recall_into(const Recall& op, int row, int index) {
  const int width = op.value.columns, first = index * width;
  float* stream = op.streams[row] + first;
  float* out = op.out[row] + first;  // It holds the normalized key for a moment.
  normalize_stream(op.keys[row] + first, op.key_weight + first, width, op.eps, out);
  const float match = dot_in_strands(out, op.queries[row] + first, width) / std::sqrt(float(width));
  const float root = std::sqrt(std::max(std::abs(match), Recall::kLeastMatch));
  const float gate = sigmoid(match == 0 ? 0.0f : std::copysign(root, match));
  for (int i = 0; i < width; i += kLanes) {
    const Reals recalled = load(op.value[row] + i) * gate;
    store(stream + i, load(stream + i) + recalled);
    store(out + i, recalled);
  }
  normalize_stream(out, op.out_weight + first, width, op.eps, out);
}

inline void run(const Recall& op, Team& team) {
  const int count = op.count();
  share_each(team, op.streams.rows * count, grain_for(op.value.columns),
             [&](int item) { recall_into(op, item / count, item % count); });
}
