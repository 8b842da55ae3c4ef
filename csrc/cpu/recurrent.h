// The ops that keep a state, and the Gate that follows them. A prompt runs the same code as a step, so it has the same
// bits.

inline void run(const Delay& op, Team& team) {
  share_each(team, op.x.rows, grain_for(op.x.columns), [&](int row) {
    for (int column = 0; column < op.x.columns; ++column) op.pass_on(row, column);
  });
}

inline void convolve_channels(const Convolve& op, int begin, int end) {
  const States& states = op.states;
  const int channels = op.x.columns;
  for (int row = 0; row < op.x.rows; ++row) {
    if (!states.rows[row].active) {
      std::fill(op.out[row] + begin, op.out[row] + end, 0.0f);
      continue;
    }
    const int source = states.source(row);
    float* after = states.table[states.target(row)];
    for (int c = begin; c < end; c += kLanes) {
      Reals sum = load(op.bias + c);
      UNROLL for (int tap = 0; tap < kConvolutionTaps; ++tap) {
        const Reals input = tap == kConvolutionTaps - 1 ? load(op.x[row] + c)
                            : source == States::kZero   ? Reals{}
                                                        : load(states.table[source] + tap * channels + c);
        sum = fma(input, load(op.taps + tap * channels + c), sum);
        if (tap > 0) store(after + (tap - 1) * channels + c, input);
      }
      store(op.out[row] + c, sum * sigmoid(sum));
    }
  }
}

inline void run(const Convolve& op, Team& team) {
  constexpr int kChannels = 512;
  share_each(team, ceil_div(op.x.columns, kChannels), 1, [&](int item) {
    convolve_channels(op, item * kChannels, std::min((item + 1) * kChannels, op.x.columns));
  });
}

// Takes one row's channels [c, c + kLanes) through the convolution, and moves their state on.
INLINE void convolve_lanes(const GatedConvolve& op, int row, int c, const float* before, float* after) {
  const int channels = op.x.columns;
  const Reals own = op.in_gates.data ? load(op.x[row] + c) * load(op.in_gates[row] + c) : load(op.x[row] + c);
  const auto input = [&](int i) {
    return i == op.remembered() ? own : before ? load(before + i * channels + c) : Reals{};
  };
  Reals sum{};
  for (int tap = 0; tap < op.tap_count; ++tap) {
    sum = fma(input(tap * op.dilation), load(op.taps + tap * channels + c), sum);
  }
  for (int i = 0; i < op.remembered(); ++i) store(after + i * channels + c, input(i + 1));
  if (op.silu) sum = sum * sigmoid(sum);
  if (op.out_gates.data) sum = sum * load(op.out_gates[row] + c);
  store(op.out[row] + c, op.accumulate ? load(op.out[row] + c) + sum : sum);
}

inline void run(const GatedConvolve& op, Team& team) {
  constexpr int kChannels = 256;
  const States& states = op.states;
  share_each(team, ceil_div(op.x.columns, kChannels), 1, [&](int item) {
    const int begin = item * kChannels, end = std::min(begin + kChannels, op.x.columns);
    for (int row = 0; row < op.x.rows; ++row) {
      if (!states.rows[row].active) {
        if (!op.accumulate) std::fill(op.out[row] + begin, op.out[row] + end, 0.0f);
        continue;
      }
      const int source = states.source(row);
      const float* before = source == States::kZero ? nullptr : states.table[source];
      float* after = states.table[states.target(row)];
      for (int c = begin; c < end; c += kLanes) convolve_lanes(op, row, c, before, after);
    }
  });
}

// One row's update of one head.
struct HeadUpdate {
  static constexpr int kColumns = 4;  // At a time, so that their sums do not wait for each other.
  alignas(64) float query[kMaxKeySize], key[kMaxKeySize];
  int size;
  bool corrects;  // The delta rule.
  float decay, strength, skip;

  HeadUpdate(const Recur& op, int row, int head) : size(op.key_size), corrects(op.strengths.data) {
    const float raw = op.steps[row][head] + op.step_bias[head], step = raw > 20 ? raw : float(log(1.0 + exp(raw)));
    decay = exp(-op.rates[head] * step);
    strength = corrects ? sigmoid(op.strengths[row][head]) : step;
    skip = op.skips[head];
    const float *q = op.queries[row] + op.first_key_of(head), *k = op.keys[row] + op.first_key_of(head);
    const float query_scale = corrects ? float(1 / std::sqrt((sum_of_squares(q, size) + 1e-6) * size)) : 1.0f;
    const float key_scale = corrects ? float(1 / std::sqrt(sum_of_squares(k, size) + 1e-6)) : 1.0f;
    for (int i = 0; i < size; ++i) query[i] = q[i] * query_scale, key[i] = k[i] * key_scale;
  }

  // `before` may be `after`.
  INLINE void apply(const float* before, float* after, const float* values, float* out) const {
    Strands known[kColumns] = {};
    for (int first = 0; corrects && first < size; first += kStrands) {
      UNROLL for (int v = 0, i = first; v < kStrandVectors; ++v, i += kLanes) {
        UNROLL for (int c = 0; c < kColumns; ++c) known[c][v] =
            fma(load(before + c * size + i), load(key + i), known[c][v]);
      }
    }
    Reals changes[kColumns];
    UNROLL for (int c = 0; c < kColumns; ++c) {
      changes[c] = splat(strength * (corrects ? values[c] - decay * sum_strands(known[c]) : values[c]));
    }
    Strands read[kColumns] = {};
    for (int first = 0; first < size; first += kStrands) {
      prefetch(before + kColumns * (2 * size + first), kColumns * kStrands);
      UNROLL for (int v = 0, i = first; v < kStrandVectors; ++v, i += kLanes) {
        UNROLL for (int c = 0; c < kColumns; ++c) {
          const Reals state = fma(load(key + i), changes[c], load(before + c * size + i) * decay);
          store(after + c * size + i, state);
          read[c][v] = fma(state, load(query + i), read[c][v]);
        }
      }
    }
    UNROLL for (int c = 0; c < kColumns; ++c) out[c] = sum_strands(read[c]) + skip * values[c];
  }
};

inline void run(const Recur& op, Team& team) {
  const States& states = op.states;
  const int head_floats = op.value_size * op.key_size;
  share_each(team, op.heads(), 1, [&](int head) {
    for (int row = 0; row < op.out.rows; ++row) {
      float* out = op.out[row] + head * op.value_size;
      if (!states.rows[row].active) {
        std::fill_n(out, op.value_size, 0.0f);
        continue;
      }
      const HeadUpdate update(op, row, head);
      const int source = states.source(row);
      float* after = states.table[states.target(row)] + head * head_floats;
      if (source == States::kZero) std::fill_n(after, head_floats, 0.0f);
      const float* before = source == States::kZero ? after : states.table[source] + head * head_floats;
      const float* values = op.values[row] + head * op.value_size;
      for (int c = 0; c < op.value_size; c += HeadUpdate::kColumns) {
        update.apply(before + c * op.key_size, after + c * op.key_size, values + c, out + c);
      }
    }
  });
}

inline void run(const Gate& op, Team& team) {
  const int run = op.columns_per_gate();
  share_each(team, op.x.rows, grain_for(op.x.columns), [&](int row) {
    for (int c = 0; c < op.x.columns; c += kLanes) {
      const Reals gate = run == 1 ? load(op.gates[row] + c) : splat(op.gates[row][c / run]);
      store(op.out[row] + c, load(op.x[row] + c) * (op.silu ? gate * sigmoid(gate) : sigmoid(gate)));
    }
  });
}
