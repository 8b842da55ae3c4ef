// Shares attention out among the threads. No result depends on them, on the cache's capacity or on the other rows.
//
// The queries that read one cache head of one sequence go through its tiles together, in batches: a group's heads,
// and a prompt's rows or a step's draft tokens. Rows that have chosen their own blocks go alone.

constexpr int kBatchBlocks = 12;  // Their queries and sums stay in L1 beside a tile.
constexpr int kBatchQueries = kBatchBlocks * kBlockQueries;

// Some queries of one sequence, for any cache head. They are numbered by row, and within a row by head.
struct Batch {
  const int* rows;  // The sequence's.
  Span queries;
  Span positions;  // That any of them sees.

  int blocks() const { return ceil_div(queries.end - queries.begin, kBlockQueries); }
  Span segments() const { return {positions.begin / kSegmentPositions, ceil_div(positions.end, kSegmentPositions)}; }
};

inline Span visible_positions(const Attention& op, int row) {
  // GatheredTile masks what a row does not see, so here it sees whole tiles.
  if (op.chosen) return {0, round_up(op.last_counted(row) + 1, kTilePositions)};
  return {op.first_visible(op.rows[row].position), op.last_visible(row) + 1};
}

inline Span joined(Span a, Span b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }
inline Span overlap(Span a, Span b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }
inline bool is_empty(Span span) { return span.begin >= span.end; }

// Divides the active rows' queries into batches.
inline std::span<const Batch> form_batches(const Attention& op, Scratch& scratch) {
  const int group = op.group();
  int* rows = scratch.take<int>(op.queries.rows);
  int* rows_end = rows;
  for (int row = 0; row < op.queries.rows; ++row) {
    if (op.rows[row].active) *rows_end++ = row;
  }
  const auto sequence_of = [&](int row) { return std::pair(op.rows[row].sequence, op.rows[row].rope_offset); };
  std::sort(rows, rows_end, [&](int a, int b) { return std::pair(sequence_of(a), a) < std::pair(sequence_of(b), b); });

  Batch* batches = scratch.take<Batch>(op.queries.rows * ceil_div(group, kBatchQueries));
  Batch* batches_end = batches;
  while (rows < rows_end) {
    const auto is_other = [&](int row) { return op.chosen || sequence_of(row) != sequence_of(*rows); };
    int* others = std::find_if(rows + 1, rows_end, is_other);
    const int count = int(others - rows) * group;
    for (int first = 0; first < count; first += kBatchQueries) {
      Batch batch{rows, {first, std::min(first + kBatchQueries, count)}, visible_positions(op, rows[first / group])};
      for (int i = first / group; i * group < batch.queries.end; ++i) {
        batch.positions = joined(batch.positions, visible_positions(op, rows[i]));
      }
      *batches_end++ = batch;
    }
    rows = others;
  }
  return {batches, batches_end};
}

inline Totals* take_totals(int count, int size, Scratch& scratch) {
  Totals* totals = scratch.take<Totals>(count);
  float* sums = scratch.take<float>(size_t(count) * kBlockQueries * size);
  for (int i = 0; i < count; ++i) totals[i].sums = sums + size_t(i) * kBlockQueries * size;
  return totals;
}

// Writes the results of one block of a batch.
inline void write_results(const Attention& op, const Batch& batch, int head, int block, const Totals& totals) {
  const int size = op.cache.head_size, group = op.group();
  const int first = batch.queries.begin + block * kBlockQueries;
  Reals sinks = {};
  for (int q = 0; op.sinks && q < kBlockQueries; ++q) sinks[q] = op.sinks[head * group + (first + q) % group];
  const Reals factors = op.sinks ? totals.denominator.factor_beside(sinks) : 1.0f / totals.denominator.mass;
  for (int q = 0; q < std::min(kBlockQueries, batch.queries.end - first); ++q) {
    float* out = op.out[batch.rows[(first + q) / group]] + (head * group + (first + q) % group) * size;
    for (int j = 0; j < size; j += kLanes) store(out + j, load(totals.sums + q * size + j) * factors[q]);
  }
}

// One thread's means of taking a batch through segments. Tile is Int8Tile, Bf16Tile or a GatheredTile.
template <typename Tile>
class SegmentReader {
 public:
  SegmentReader(const Attention& op, Scratch& scratch)
      : op_(op),
        bias_width_(op.key_bias ? 2 * op.rope.pairs : 0),
        blocks_(scratch.take<QueryBlock>(kBatchBlocks)),
        buffer_(Tile::take_buffer(op, scratch)),
        angles_(take_transposed_tile(bias_width_, scratch)),
        bias_factors_(scratch.take<float>(kBatchQueries * bias_width_)) {}

  // Prepares a batch's queries for one cache head, unless they are those that it has.
  void open(const Batch& batch, int head) {
    if (batch_ == &batch && head_ == head) return;
    batch_ = &batch;
    head_ = head;
    for (int number = 0; number < batch.queries.end - batch.queries.begin; ++number) prepare_query(number);
  }

  // Gives each block's totals over a segment.
  void read(int segment, Totals* totals) const {
    const int blocks = batch_->blocks();
    for (int b = 0; b < blocks; ++b) totals[b].clear(op_.cache.head_size);
    const Span wanted = overlap(batch_->positions, {segment * kSegmentPositions, (segment + 1) * kSegmentPositions});
    for (int first = wanted.begin / kTilePositions * kTilePositions; first < wanted.end; first += kTilePositions) {
      const TilePlace place = find_tile(first);
      const Tile tile(op_, place, buffer_);
      if (bias_width_) {
        const float* angles = rope_row(op_.rope, first_row(), first);
        transpose_tile(angles, bias_width_, place.wanted, angles + kTilePositions * bias_width_, angles_);
      }
      for (int b = 0; b < blocks; ++b) {
        if (is_empty(overlap(blocks_[b].seen_by_any, {first, first + kTilePositions}))) continue;
        attend<kBlockQueries>(tile, first, blocks_[b], totals[b]);
      }
    }
  }

 private:
  const Row& first_row() const { return op_.rows[batch_->rows[0]]; }

  void prepare_query(int number) {
    const int group = op_.group(), query = batch_->queries.begin + number, row = batch_->rows[query / group];
    const int q = number % kBlockQueries;
    QueryBlock& block = blocks_[number / kBlockQueries];
    const Span visible = visible_positions(op_, row);
    block.count = q + 1;
    block.visible[q] = visible;
    block.seen_by_any = q ? joined(block.seen_by_any, visible) : visible;
    block.seen_by_all = q ? overlap(block.seen_by_all, visible) : visible;
    block.queries[q] = op_.queries[row] + (head_ * group + query % group) * op_.cache.head_size;
    Tile::prepare_query(op_, block, q);

    float* factors = bias_factors_ + number * bias_width_;
    for (int j = 0; j < bias_width_; ++j) factors[j] = op_.bias_factor(block.queries[q], head_, j);
    block.bias_factors[q] = factors;
  }

  TilePlace find_tile(int first) const {
    const Span positions = batch_->positions;
    const int sequence = first_row().sequence, end = first + kTilePositions;
    const int restart = positions.begin / kTilePositions * kTilePositions;
    return {
        .first_position = first,
        .wanted = overlap({0, kTilePositions}, {positions.begin - first, positions.end - first}),
        .index = op_.cache.index(sequence, head_, first),
        .next = end < positions.end ? op_.cache.index(sequence, head_, end)
                                    : op_.cache.index(sequence, (head_ + 1) % op_.cache.heads, restart),
        .row = batch_->rows[0],
        .head = head_,
    };
  }

  // It passes on to the instance for the block's own number of queries.
  template <int kQueries>
  [[gnu::noinline, gnu::flatten]] void attend(const Tile& tile, int first_position, const QueryBlock& block,
                                              Totals& totals) const {
    if constexpr (kQueries > 1) {
      if (block.count < kQueries) return attend<kQueries - 1>(tile, first_position, block, totals);
    }
    TileTable scores;
    tile.template score<kQueries>(block, scores);
    if (bias_width_) add_bias_scores<kQueries>(op_, block, angles_, scores);
    for (int q = 0; !sees_whole_tile(block, first_position) && q < kQueries; ++q) {
      mask(scores.of[q], first_position, block.visible[q], -kInfinity, scores.of[q]);
    }
    tile.template add_to<kQueries>(totals, block, scores);
  }

  const Attention& op_;
  const int bias_width_;
  QueryBlock* const blocks_;
  const typename Tile::Buffer buffer_;
  float *const angles_, *const bias_factors_;
  const Batch* batch_ = nullptr;
  int head_ = 0;
};

// An item of work is a batch and a cache head.
template <typename Tile>
void attend_by_batch(const Attention& op, std::span<const Batch> batches, Team& team) {
  const int size = op.cache.head_size, count = int(batches.size());
  share(team, count * op.cache.heads, 1, [&](Worker& worker) {
    SegmentReader<Tile> reader(op, worker.scratch);
    Totals* totals = take_totals(kBatchBlocks, size, worker.scratch);
    Totals* parts = take_totals(kBatchBlocks, size, worker.scratch);
    for_each_claimed(worker, [&](int item) {
      const Batch& batch = batches[item % count];
      const Span segments = batch.segments();
      reader.open(batch, item / count);
      reader.read(segments.begin, totals);
      for (int segment = segments.begin + 1; segment < segments.end; ++segment) {
        reader.read(segment, parts);
        for (int b = 0; b < batch.blocks(); ++b) totals[b].add(parts[b], size);
      }
      for (int b = 0; b < batch.blocks(); ++b) write_results(op, batch, item / count, b, totals[b]);
    });
  });
}

// An item of work is one segment of those. A second round adds the segments up.
template <typename Tile>
void attend_by_segment(const Attention& op, std::span<const Batch> batches, Team& team) {
  const int size = op.cache.head_size, count = int(batches.size());
  int segments = 0, blocks = 0;  // The most of any batch.
  for (const Batch& batch : batches) {
    segments = std::max(segments, batch.segments().end - batch.segments().begin);
    blocks = std::max(blocks, batch.blocks());
  }
  Totals* parts = take_totals(count * op.cache.heads * segments * blocks, size, team.scratch);
  share(team, count * op.cache.heads * segments, 1, [&](Worker& worker) {
    SegmentReader<Tile> reader(op, worker.scratch);
    for_each_claimed(worker, [&](int item) {
      const Batch& batch = batches[item / segments % count];
      const int segment = batch.segments().begin + item % segments;
      if (segment >= batch.segments().end) return;
      reader.open(batch, item / segments / count);
      reader.read(segment, parts + item * blocks);
    });
  });
  share_each(team, count * op.cache.heads, grain_for(segments * blocks * size), [&](int item) {
    const Batch& batch = batches[item % count];
    Totals* own = parts + item * segments * blocks;
    for (int b = 0; b < batch.blocks(); ++b) {
      for (int i = 1; i < batch.segments().end - batch.segments().begin; ++i) own[b].add(own[i * blocks + b], size);
      write_results(op, batch, item / count, b, own[b]);
    }
  });
}

template <typename Tile>
void attend(const Attention& op, std::span<const Batch> batches, Team& team) {
  const auto is_short = [](const Batch& batch) { return batch.segments().end - batch.segments().begin == 1; };
  // Enough batches keep all threads busy, without the second round that splitting them takes.
  const bool has_enough = int(batches.size()) * op.cache.heads >= 8 * team.threads();
  if (has_enough || std::all_of(batches.begin(), batches.end(), is_short)) attend_by_batch<Tile>(op, batches, team);
  else attend_by_segment<Tile>(op, batches, team);
}

inline void run(const Attention& op, Team& team) {
  for (int row = 0; row < op.queries.rows; ++row) {
    if (!op.rows[row].active) std::fill_n(op.out[row], op.out.columns, 0.0f);
  }
  const std::span<const Batch> batches = form_batches(op, team.scratch);
  if (batches.empty()) return;
  if (op.chosen && op.cache.key_scales) attend<GatheredTile<Int8Tile>>(op, batches, team);
  else if (op.chosen) attend<GatheredTile<Bf16Tile>>(op, batches, team);
  else if (op.cache.key_scales) attend<Int8Tile>(op, batches, team);
  else attend<Bf16Tile>(op, batches, team);
}
