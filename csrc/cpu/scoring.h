// From a row's logits to its scores, and the best score of each tile of 16.

struct Scores {
  float* values;      // [tiles * 16]; -inf where an id is not allowed
  float* tile_bests;  // NaN counts as +inf.
  float* spare;
  int tiles;

  Scores(const Scoring& scoring, Scratch& scratch) : tiles(ceil_div(scoring.logits.columns, kTileRows)) {
    values = scratch.take<float>(tiles * kTileRows);
    spare = scratch.take<float>(tiles * kTileRows);
    tile_bests = scratch.take<float>(tiles);
  }

  // `logits` and `negative` may be `values` and `spare`.
  void compute(const Scoring& scoring, int row, const float* logits, const float* negative, const uint8_t* wanted) {
    const RowSampler sampler(scoring, row);
    const int count = scoring.logits.columns;
    if (sampler.guided) {
      const float guidance = sampler.guidance;
      for (int c = 0; c < count; ++c) values[c] = negative[c] + guidance * (logits[c] - negative[c]);
    } else if (logits != values) {
      std::copy_n(logits, count, values);
    }
    for (int i = scoring.first_bias_of(row), end = i + sampler.bias_count; i < end; ++i) {
      const int column = scoring.bias_ids[i] - scoring.first_id;
      if (column >= 0 && column < count) values[column] += scoring.bias_values[i];
    }
    penalize(scoring, sampler);
    ban(sampler, scoring.first_id, count);
    if (sampler.masked) apply_mask(scoring.mask_of(row), scoring.first_id);
    for (int tile = 0; tile < tiles; ++tile) tile_bests[tile] = !wanted || wanted[tile] ? best_of(tile) : -kInfinity;
  }

  // At least `rank` scores reach this one.
  float tile_best_at_rank(int rank) const {
    if (rank > tiles) return -kInfinity;
    std::copy_n(tile_bests, tiles, spare);
    std::nth_element(spare, spare + rank - 1, spare + tiles, std::greater());
    return spare[rank - 1];
  }

 private:
  float best_of(int tile) const {
    Reals best = splat(-kInfinity);
    UNROLL for (int lane = 0; lane < kTileRows; lane += kLanes) {
      const Reals scores = load(values + tile * kTileRows + lane);
      best = max(best, scores == scores ? scores : splat(kInfinity));
    }
    return max_lanes(best);
  }

  // Calls visit(column, occurrences) once for each id among the latest `span` tokens.
  template <typename Visit>
  void for_each_recent(const Scoring& scoring, const RowSampler& sampler, int span, Visit visit) {
    const auto for_each_column = [&](auto use) {
      for (int age = 0; age < span; ++age) {
        const int column = sampler.token_aged(age) - scoring.first_id;
        if (column >= 0 && column < scoring.logits.columns) use(column);
      }
    };
    float* occurrences = spare;
    for_each_column([&](int c) { occurrences[c] = 0; });
    for_each_column([&](int c) { ++occurrences[c]; });
    for_each_column([&](int c) {
      if (occurrences[c]) visit(c, std::exchange(occurrences[c], 0));
    });
  }

  void penalize(const Scoring& scoring, const RowSampler& sampler) {
    for_each_recent(scoring, sampler, sampler.repetition_span(), [&](int c, int occurrences) {
      float factor = sampler.repetition_penalty;
      while (sampler.penalty_window && --occurrences) factor *= sampler.repetition_penalty;
      values[c] = values[c] < 0 ? values[c] * factor : values[c] / factor;
    });
    for_each_recent(scoring, sampler, sampler.output_span(), [&](int c, float occurrences) {
      values[c] -= sampler.presence_penalty + sampler.frequency_penalty * occurrences;
    });
  }

  void apply_mask(const uint32_t* mask, int first_id) {
    Ints lane_bits;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1 << lane;
    for (int column = 0, id = first_id; column < tiles * kTileRows; column += kLanes, id += kLanes) {
      const Ints allowed = lane_bits & int32_t(mask[id / 32] >> id % 32);
      store(values + column, allowed != 0 ? load(values + column) : splat(-kInfinity));
    }
  }

  void ban(const Sampler& sampler, int first_id, int count) {
    float end_scores[kMaxEndIds];
    for (int i = 0; i < kMaxEndIds; ++i) {
      const int column = sampler.end_ids[i] - first_id;
      end_scores[i] = column >= 0 && column < count && sampler.step >= sampler.min_tokens ? values[column] : -kInfinity;
    }
    std::fill(values, values + std::clamp(sampler.allowed_begin - first_id, 0, count), -kInfinity);
    std::fill(values + std::clamp(sampler.allowed_end - first_id, 0, count), values + tiles * kTileRows, -kInfinity);
    for (int i = 0; i < kMaxEndIds; ++i) {
      const int column = sampler.end_ids[i] - first_id;
      if (column >= 0 && column < count) values[column] = end_scores[i];
    }
  }
};

// Gives a row's coarse logits what they lack: the mean row's logit and the softcap.
inline void complete_logits(const Candidates& op, int row, float* __restrict logits) {
  const int8_t* x = static_cast<const int8_t*>(op.x.values) + row * round_up(op.x.columns, kTileColumns);
  const float offset = std::inner_product(op.mean_row, op.mean_row + op.x.columns, x, 0.0f) * op.x.scales[row];
  const float* coarse = op.scoring.logits[row];
  const int count = op.scoring.logits.columns;
  for (int c = 0; c < count; ++c) logits[c] = coarse[c] + offset;
  for (int c = 0; op.softcap > 0 && c < count; c += kLanes)
    store(logits + c, apply_softcap(load(logits + c), op.softcap));
}

inline void mark_candidates(const Candidates& op, Worker& worker) {
  const Scoring& scoring = op.scoring;
  Scores scores(scoring, worker.scratch);
  for_each_claimed(worker, [&](int row) {
    const Sampler& sampler = scoring.sampler_of(row);
    const bool running = sampler.status == Status::running;
    if (row > 0 && scoring.sampler_of(row - 1).leads_a_pair()) return;
    uint8_t* wanted = op.wanted_tiles + row * scores.tiles;
    if (running && sampler.keeps_few(op.count)) {
      complete_logits(op, row, scores.values);
      if (sampler.guided) complete_logits(op, row + 1, scores.spare);
      scores.compute(scoring, row, scores.values, scores.spare, nullptr);
      const float least = std::max(scores.tile_best_at_rank(op.count), std::numeric_limits<float>::lowest());
      for (int tile = 0; tile < scores.tiles; ++tile) wanted[tile] = scores.tile_bests[tile] >= least;
    } else {
      std::fill_n(wanted, scores.tiles, running);
    }
    if (running && sampler.guided) std::copy_n(wanted, scores.tiles, wanted + scores.tiles);
  });
}

inline void run(const Candidates& op, Team& team) {
  share(team, op.scoring.logits.rows, 1, [&](Worker& worker) { mark_candidates(op, worker); });
}
