// The indexer: the keys of blocks, and each row's choice among them.

inline const float* first_angles(const IndexAppend& op, int row, int64_t index) {
  const int first = op.row_with(op.rows[row].position - (kBlockPositions - 1), row);
  if (first < 0) return op.cache.angles + index * 2 * op.rope.pairs;
  return rope_row(op.rope, op.rows[first], op.rows[first].position);
}

// The mean of the keys of the block that a row ends.
inline void average_block(const IndexAppend& op, int row, int64_t index, float* mean) {
  const int size = op.cache.head_size;
  std::fill_n(mean, size, 0.0f);
  for (int place = 0; place < kBlockPositions; ++place) {
    const int source = op.row_with(op.rows[row].position - (kBlockPositions - 1) + place, row);
    alignas(64) uint16_t rounded[kMaxHeadSize];
    if (source >= 0) store_as_bf16(op.keys[source], size, 0, rounded);
    const uint16_t* key = source >= 0 ? rounded : op.cache.token_key(index, place);
    for (int j = 0; j < size; j += kLanes) store(mean + j, load(mean + j) + load_reals(key + j));
  }
  for (int j = 0; j < size; ++j) mean[j] *= 1.0f / kBlockPositions;
}

// Takes a query or a key through the norm, RoPE and the rotation. Op is IndexAppend or ChooseBlocks.
template <typename Op>
void prepare_index_head(const Op& op, const float* raw, const float* angles, float* __restrict out) {
  const int size = op.cache.head_size;
  const float factor = inverse_rms_of_heads(raw, size, op.eps);
  for (int j = 0; j < size; ++j) out[j] = raw[j] * factor * op.norm[j];
  turn(out, angles, op.rope.pairs);
  butterflies(out, size, op.cache.rotation_block());
}

inline void store_block_key(const IndexAppend& op, int row, int64_t index) {
  const int size = op.cache.head_size;
  alignas(64) float mean[kMaxHeadSize], key[kMaxHeadSize];
  alignas(64) int8_t levels[kMaxHeadSize];
  average_block(op, row, index, mean);
  prepare_index_head(op, mean, first_angles(op, row, index), key);
  op.cache.scales[index] = quantize_absmax(key, size, levels);
  for (int word = 0; word < size / 4; ++word) std::memcpy(op.cache.key_word(index, word), levels + 4 * word, 4);
}

inline void run(const IndexAppend& op, Team& team) {
  const int size = op.cache.head_size, angles = 2 * op.rope.pairs;
  share_each(team, op.keys.rows, grain_for(size), [&](int number) {
    const Row& row = op.rows[number];
    if (!row.active) return;
    const int64_t index = op.cache.index(row.sequence, row.position / kBlockPositions);
    const int place = row.position % kBlockPositions;
    if (place == kBlockPositions - 1) return store_block_key(op, number, index);
    store_as_bf16(op.keys[number], size, 0, op.cache.token_key(index, place));
    if (place == 0) std::copy_n(rope_row(op.rope, row, row.position), angles, op.cache.angles + index * angles);
  });
}

// Takes a few rows at a time through the block keys, so that they share each read, and their scores stay in a cache.
class BlockChooser {
 public:
  static constexpr int kRows = 32;

  BlockChooser(const ChooseBlocks& op, Scratch& scratch)
      : op_(op),
        heads_(round_up(op.heads(), kBlockQueries)),
        head_stride_(kFactorPlanes * round_up(op.cache.head_size / 4, kStrands)),
        score_stride_(round_up(op.reach / kBlockPositions, kPageBlocks)),
        factors_(scratch.take<int32_t>(std::min(kRows, op.queries.rows) * heads_ * head_stride_)),
        scores_(scratch.take<float>(size_t(std::min(kRows, op.queries.rows)) * score_stride_)) {}

  // Each of the rows, of which there are up to kRows, has to choose.
  void choose(std::span<const int> rows, Team& team) {
    const int count = int(rows.size());
    int pages = 0;
    for (const int row : rows) pages = std::max(pages, ceil_div(op_.complete_blocks(row), kPageBlocks));
    share_each(team, count, grain_for(op_.queries.columns), [&](int slot) { prepare_queries(rows[slot], slot); });
    share_each(team, pages, 2, [&](int page) { score_page(rows, page * kPageBlocks); });
    share_each(team, count, 1, [&](int slot) { select(rows[slot], scores_ + size_t(slot) * score_stride_); });
  }

 private:
  void prepare_queries(int row, int slot) {
    const int size = op_.cache.head_size;
    const float* angles = rope_row(op_.rope, op_.rows[row], op_.rows[row].position);
    alignas(64) float queries[kMaxIndexHeads * kMaxHeadSize];
    alignas(64) int8_t levels[kMaxIndexHeads * kMaxHeadSize + sizeof(Ints)] = {};  // Further heads add nothing.
    for (int head = 0; head < op_.heads(); ++head) {
      prepare_index_head(op_, op_.queries[row] + head * size, angles, queries + head * size);
    }
    query_scales_[slot] = quantize_absmax(queries, op_.queries.columns, levels);
    for (int head = 0; head < heads_; ++head) {
      for (int word = 0; word < size / 4; word += kLanes) {
        int32_t* factors = factors_ + (slot * heads_ + head) * head_stride_ + word;
        TileProduct<int8_t>::store_factors(load<Ints>(levels + head * size + 4 * word), factors, size / 4);
      }
    }
  }

  // Neighbouring rows of one sequence share a TileProduct.
  void score_page(std::span<const int> rows, int first_block) const {
    const IndexCache& cache = op_.cache;
    const auto needs_page = [&](int slot) { return first_block < op_.complete_blocks(rows[slot]); };
    for (int slot = 0; slot < int(rows.size());) {
      if (!needs_page(slot)) {
        ++slot;
        continue;
      }
      const int sequence = op_.rows[rows[slot]].sequence;
      const bool goes_on = first_block + kPageBlocks < op_.complete_blocks(rows[slot]);
      const int64_t index = cache.index(sequence, first_block);
      const int64_t next = goes_on ? cache.index(sequence, first_block + kPageBlocks) : index;
      prefetch(cache.scales + next, kPageBlocks);
      const TileProduct<int8_t> keys(cache.key_word(index, 0), cache.head_size / 4, kPageBlocks);
      for (; slot < int(rows.size()) && op_.rows[rows[slot]].sequence == sequence; ++slot) {
        float* scores = scores_ + size_t(slot) * score_stride_ + first_block;
        if (needs_page(slot)) score_blocks(keys, cache.scales + index, cache.key_word(next, 0), slot, scores);
      }
    }
  }

  [[gnu::noinline, gnu::flatten]] void score_blocks(const TileProduct<int8_t>& keys, const float* key_scales,
                                                    const int8_t* ahead, int slot, float* __restrict scores) const {
    constexpr int kVectors = std::min(kPanelVectors, kPageBlocks / kLanes);
    for (int block = 0; block < kPageBlocks; block += kVectors * kLanes) {
      Ints totals[kVectors] = {};
      for (int head = 0; head < heads_; head += kBlockQueries) {
        Ints sums[kBlockQueries][kVectors];
        const int32_t* factors = factors_ + (slot * heads_ + head) * head_stride_;
        keys.multiply(block, factors, head_stride_, ahead + block * op_.cache.head_size, sums);
        UNROLL for (int q = 0; q < kBlockQueries; ++q) {
          UNROLL for (int v = 0; v < kVectors; ++v) totals[v] += max(sums[q][v], Ints{});
        }
      }
      UNROLL for (int v = 0, at = block; v < kVectors; ++v, at += kLanes) {
        store(scores + at, to_reals(totals[v]) * load(key_scales + at) * query_scales_[slot]);
      }
    }
  }

  // No score is negative, so their bits order as they do. Those bits are settled one by one for the last that is
  // chosen.
  void select(int row, float* scores) const {
    const int count = op_.complete_blocks(row), padded = round_up(count, kLanes), wanted = op_.most_chosen;
    std::fill(scores + count, scores + padded, 0.0f);
    const auto count_from = [&](int32_t least) {
      Ints counts = {};
      for (int i = 0; i < padded; i += kLanes) counts -= load<Ints>(scores + i) >= least;
      return sum_lanes(counts);
    };
    Ints faults = {};
    for (int i = 0; i < padded; i += kLanes) {
      const Ints is_finite = load(scores + i) < kInfinity;
      faults |= ~is_finite;
      store(scores + i, is_finite ? load(scores + i) : splat(kInfinity));
    }
    if (any(faults)) op_.fault_marks[row][0] = std::numeric_limits<float>::quiet_NaN();

    int32_t least = 0;
    for (int32_t bit = 1 << 30; bit; bit /= 2) {
      const int reaching = count_from(least | bit);
      if (reaching >= wanted) least |= bit;
      if (reaching == wanted) break;
    }
    int ties = wanted - count_from(least + 1);
    int32_t* list = op_.chosen_by(row);
    for (int block = 0, taken = 0; taken < wanted; ++block) {
      const int32_t score = std::bit_cast<int32_t>(scores[block]);
      const bool wins_tie = score == least && ties > 0;
      list[taken] = block;
      taken += (score > least) | wins_tie;
      ties -= wins_tie;
    }
    list[wanted] = op_.fixed_entry(row, wanted);
  }

  const ChooseBlocks& op_;
  const int heads_, head_stride_, score_stride_;
  int32_t* const factors_;
  float* const scores_;
  float query_scales_[kRows];
};

inline void run(const ChooseBlocks& op, Team& team) {
  int* rows = team.scratch.take<int>(op.queries.rows);
  int count = 0;
  for (int row = 0; row < op.queries.rows; ++row) {
    if (op.has_to_choose(row)) {
      rows[count++] = row;
      continue;
    }
    for (int entry = 0; entry <= op.most_chosen; ++entry) op.chosen_by(row)[entry] = op.fixed_entry(row, entry);
  }
  if (!count) return;
  BlockChooser chooser(op, team.scratch);
  for (int first = 0; first < count; first += BlockChooser::kRows) {
    chooser.choose({rows + first, rows + std::min(first + BlockChooser::kRows, count)}, team);
  }
}
