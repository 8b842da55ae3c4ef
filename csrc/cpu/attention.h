// Attention in fixed chunks of positions, merged in order, so that no result depends on the threads,
// the cache's capacity or the other rows. The query heads of a group share each read of the cache.

constexpr int kChunkPositions = kPagePositions;  // Chunks end where pages do.
constexpr int kMostQueries = 4;                  // Per pass over a chunk.
// Keys, or vectors of a value, that are in flight together. Their sums for all the queries must fit the registers.
template <int kQueries>
constexpr int kReadsPerPass = 4 * kQueries + 4 <= kRegisters ? 4 : 2;

INLINE Reals load_reals(const float* source) { return load(source); }

// A chunk's result for one query: `head_size` weighted sums of values, then these.
enum PartialField { kBestScore, kMass, kPartialFields = 16 };

// scores[q][p] = queries[q] . rows[p] for p < count, in whole vectors of p; `width` is a multiple of kLanes.
// Meanwhile as many rows of `later` are fetched.
template <int kQueries, typename Element>
void dot_rows(const float* queries, int width, const Element* rows, const Element* later, int count,
              float (*scores)[kChunkPositions]) {
  constexpr int kReads = kReadsPerPass<kQueries>;
  for (int first = 0; first < count; first += kLanes) {
    Reals products[kQueries][kLanes];
    for (int lane = 0; lane < kLanes; lane += kReads) {
      const Element* row[kReads];
      UNROLL for (int r = 0; r < kReads; ++r) row[r] = rows + std::min(first + lane + r, count - 1) * width;
      prefetch(later + (first + lane) * width, kReads * width);
      Reals sums[kQueries][kReads] = {};
      for (int d = 0; d < width; d += kLanes) {
        UNROLL for (int r = 0; r < kReads; ++r) {
          const Reals key = load_reals(row[r] + d);
          UNROLL for (int q = 0; q < kQueries; ++q) sums[q][r] = fma(key, load(queries + q * width + d), sums[q][r]);
        }
      }
      UNROLL for (int q = 0; q < kQueries; ++q) {
        UNROLL for (int r = 0; r < kReads; ++r) products[q][lane + r] = sums[q][r];
      }
    }
    for (int q = 0; q < kQueries; ++q) store(scores[q] + first, sum_each(products[q]));
  }
}

// Lanes [d, d + kVectors * kLanes) of each query's weighted sum of values.
template <int kQueries, int kVectors, typename Element>
INLINE void mix_values(const float (*weights)[kChunkPositions], const Element* values, const Element* later, int count,
                       int size, int d, float* partials) {
  Reals sums[kQueries][kVectors] = {};
  for (int p = 0; p < count; ++p) {
    prefetch(later + p * size + d, kVectors * kLanes);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Reals value = load_reals(values + p * size + d + v * kLanes);
      UNROLL for (int q = 0; q < kQueries; ++q) sums[q][v] = fma(value, splat(weights[q][p]), sums[q][v]);
    }
  }
  UNROLL for (int q = 0; q < kQueries; ++q) {
    UNROLL for (int v = 0; v < kVectors; ++v)
        store(partials + q * (size + kPartialFields) + d + v * kLanes, sums[q][v]);
  }
}

// The key bias's share of each score: see Attention in ops.h.
inline void add_bias_scores(const Attention& op, const Row& row, int head, const float* query, Span positions,
                            float* scores) {
  const int pairs = op.rope.pairs;
  const float* bias = op.key_bias + head * op.cache.head_size;
  alignas(64) float factors[kMaxHeadSize];
  for (int a = 0, b = pairs; a < pairs; ++a, ++b) {
    factors[a] = query[a] * bias[a] + query[b] * bias[b];
    factors[b] = query[b] * bias[a] - query[a] * bias[b];
  }
  const float* angles = rope_row(op.rope, row, positions.begin);
  const int count = positions.end - positions.begin;
  alignas(64) float shares[1][kChunkPositions];
  if (2 * pairs % kLanes == 0) {
    dot_rows<1>(factors, 2 * pairs, angles, angles, count, shares);
  } else {
    for (int p = 0; p < count; ++p)
      shares[0][p] = std::inner_product(factors, factors + 2 * pairs, angles + p * 2 * pairs, 0.0f);
  }
  for (int p = 0; p < count; ++p) scores[p] += shares[0][p];
}

// Finite, so that a chunk in which a query sees nothing weighs zero and not NaN.
constexpr float kLeastBest = std::numeric_limits<float>::lowest();

// The best score and the mass of the chunks so far, for a query in each lane.
struct Softmax {
  Reals best, mass;

  INLINE Softmax() : best(splat(kLeastBest)), mass{} {}

  // Takes in a chunk's, and returns the factors for the sums so far and for the chunk's.
  INLINE std::pair<Reals, Reals> merge(Reals own_best, Reals own_mass) {
    const Reals next = max(best, own_best), earlier = exp(best - next), own = exp(own_best - next);
    best = next, mass = mass * earlier + own_mass * own;
    return {earlier, own};
  }
};

// Turns scores into softmax weights relative to the chunk's best.
inline void exponentiate(float* scores, int count, float scale, float* fields) {
  std::fill(scores + count, scores + round_up(count, kLanes), -kInfinity);
  Reals bests = splat(kLeastBest), masses = {};
  for (int p = 0; p < count; p += kLanes) bests = max(bests, load(scores + p) * scale);
  const float best = max_lanes(bests);
  for (int p = 0; p < count; p += kLanes) {
    const Reals weights = exp(load(scores + p) * scale - best);
    store(scores + p, weights);
    masses += weights;
  }
  fields[kBestScore] = best;
  fields[kMass] = sum_lanes(masses);
}

// `next` is the cache index of the keys that are likely to be read after these.
template <int kQueries, typename Element>
void attend_chunk(const Attention& op, const Row& row, int head, const float* queries, Span positions, int64_t next,
                  float* partials) {
  const Cache& cache = op.cache;
  const int size = cache.head_size, count = positions.end - positions.begin;
  const int64_t first = cache.index(row.sequence, head, positions.begin);
  alignas(64) float scores[kQueries][kChunkPositions];
  const Element* keys = static_cast<const Element*>(cache.keys) + first * size;
  const Element* values = static_cast<const Element*>(cache.values) + first * size;
  if constexpr (sizeof(Element) == 1)
    prefetch(cache.key_scales + first, count), prefetch(cache.value_scales + first, count);
  dot_rows<kQueries>(queries, size, keys, values, count, scores);
  for (int q = 0; q < kQueries; ++q) {
    float* __restrict score = scores[q];
    for (int p = 0; sizeof(Element) == 1 && p < count; ++p) score[p] *= cache.key_scales[first + p];
    if (op.key_bias) add_bias_scores(op, row, head, queries + q * size, positions, score);
    exponentiate(score, count, op.scale, partials + q * (size + kPartialFields) + size);
    for (int p = 0; sizeof(Element) == 1 && p < count; ++p) score[p] *= cache.value_scales[first + p];
  }

  const Element* next_keys = static_cast<const Element*>(cache.keys) + next * size;
  constexpr int kReads = kReadsPerPass<kQueries>;
  int d = 0;
  for (; d + kReads * kLanes <= size; d += kReads * kLanes) {
    mix_values<kQueries, kReads>(scores, values, next_keys, count, size, d, partials);
  }
  for (; d < size; d += kLanes) mix_values<kQueries, 1>(scores, values, next_keys, count, size, d, partials);
}

// One row's query heads that read one cache head.
struct HeadGroup {
  const Attention& op;
  int index, head;

  const Row& row() const { return op.rows[index]; }
  int size() const { return op.cache.head_size; }
  int queries() const { return op.queries.columns / (op.cache.heads * size()); }
  int partial_floats() const { return queries() * (size() + kPartialFields); }
  int first_position() const { return op.window ? std::max(0, row().position + 1 - op.window) : 0; }
  int first_page() const { return first_position() / kChunkPositions; }
  int chunks() const { return row().active ? row().position / kChunkPositions - first_page() + 1 : 0; }

  template <typename Element>
  void attend(int chunk, float* partials) const {
    static constexpr decltype(&attend_chunk<1, Element>) kKernels[kMostQueries] = {
        attend_chunk<1, Element>, attend_chunk<2, Element>, attend_chunk<3, Element>, attend_chunk<4, Element>};
    const int edge = (first_page() + chunk) * kChunkPositions;
    const Span positions = {std::max(edge, first_position()), std::min(edge + kChunkPositions, row().position + 1)};
    const int64_t next = positions.end > row().position ? op.cache.index(row().sequence, head + 1, first_position())
                                                        : op.cache.index(row().sequence, head, positions.end);
    for (int q = 0; q < queries(); q += kMostQueries) {
      const float* query = op.queries[index] + (head * queries() + q) * size();
      float* partial = partials + q * (size() + kPartialFields);
      kKernels[std::min(kMostQueries, queries() - q) - 1](op, row(), head, query, positions, next, partial);
    }
  }

  void attend(int chunk, float* partials) const {
    op.cache.key_scales ? attend<int8_t>(chunk, partials) : attend<uint16_t>(chunk, partials);
  }

  void merge(const float* partials) const {
    const int width = size(), count = chunks(), stride = partial_floats();
    for (int q = 0; q < queries(); ++q, partials += width + kPartialFields) {
      float* __restrict out = op.out[index] + (head * queries() + q) * width;
      std::fill_n(out, width, 0.0f);
      Softmax softmax;
      for (int chunk = 0; chunk < count; ++chunk) {
        const float* partial = partials + chunk * stride;
        const auto [earlier, own] = softmax.merge(splat(partial[width + kBestScore]), splat(partial[width + kMass]));
        for (int d = 0; d < width; d += kLanes) store(out + d, load(out + d) * earlier + load(partial + d) * own);
      }
      for (int d = 0; count && d < width; ++d) out[d] *= 1 / softmax.mass[0];
    }
  }
};

inline void attend_row_by_row(const Attention& op, Team& team) {
  const int rows = op.queries.rows, groups = rows * op.cache.heads;
  const auto group_at = [&](int item) { return HeadGroup{op, item % rows, item / rows}; };
  int most_chunks = 1;
  for (int row = 0; row < rows; ++row) most_chunks = std::max(most_chunks, group_at(row).chunks());
  const size_t chunk_floats = group_at(0).partial_floats(), group_floats = most_chunks * chunk_floats;

  // Enough groups keep all threads busy, without the second round that splitting them takes.
  if (most_chunks == 1 || groups >= 8 * team.threads()) {
    return share(team, groups, 1, [&](Worker& worker) {
      float* partials = worker.scratch.take<float>(group_floats);
      for_each_claimed(worker, [&](int item) {
        const HeadGroup group = group_at(item);
        for (int chunk = 0; chunk < group.chunks(); ++chunk) group.attend(chunk, partials + chunk * chunk_floats);
        group.merge(partials);
      });
    });
  }

  float* partials = team.scratch.take<float>(groups * group_floats);
  share_each(team, groups * most_chunks, 1, [&](int item) {
    const HeadGroup group = group_at(item / most_chunks);
    if (item % most_chunks < group.chunks()) group.attend(item % most_chunks, partials + item * chunk_floats);
  });
  share_each(team, groups, grain_for(group_floats),
             [&](int item) { group_at(item).merge(partials + item * group_floats); });
}
