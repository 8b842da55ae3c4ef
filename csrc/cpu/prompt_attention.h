// Attention for consecutive rows of one sequence, with the bits of attention.h.
//
// There a vector runs along a head. Here each lane is a query, so that a key or a value is widened once for a whole
// block of queries, and the inner loops are those of a matrix product. Every sum is taken in the same order as there.

constexpr int kTileVectors = kRegisters == 32 ? 4 : 3;  // Of queries, in a tile of sums.
constexpr int kTileScalars = 4;                         // Positions or elements of a head, in that tile.
constexpr int kTileQueries = kTileVectors * kLanes;
constexpr int kBlockTiles = ceil_div(96, kTileQueries);

using QueryVectors = Reals[kTileVectors];

struct TileSums {
  QueryVectors of[kTileScalars] = {};

  // of[i] += vectors * scalars[i * stride]
  INLINE void add(const QueryVectors& vectors, const float* scalars, int stride) {
    UNROLL for (int i = 0; i < kTileScalars; ++i) {
      const Reals scalar = splat(scalars[i * stride]);
      UNROLL for (int v = 0; v < kTileVectors; ++v) of[i][v] = fma(scalar, vectors[v], of[i][v]);
    }
  }
};

// What lanes [first, first + kCount) of dot_rows() add up to, for kTileScalars keys.
template <int kCount>
INLINE TileSums dot_lanes(const QueryVectors* queries, const float* keys, int size, int first) {
  TileSums sums;
  if constexpr (kCount == 1) {
    int d = first;
    do sums.add(queries[d], keys + d, size);
    while ((d += kLanes) < size);
  } else {
    const TileSums left = dot_lanes<kCount / 2>(queries, keys, size, first);
    sums = dot_lanes<kCount / 2>(queries, keys, size, first + kCount / 2);
    UNROLL for (int i = 0; i < kTileScalars; ++i) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) sums.of[i][v] += left.of[i][v];
    }
  }
  return sums;
}

// Some positions of one cache head, as float32. The rows after them are zeros, up to a whole vector.
struct WideChunk {
  float *keys, *values;
  alignas(64) float key_scales[kChunkPositions], value_scales[kChunkPositions];
  Span positions;

  WideChunk(int size, Scratch& scratch)
      : keys(scratch.take<float>(kChunkPositions * size)), values(scratch.take<float>(kChunkPositions * size)) {}

  template <typename Element>
  void read(const Cache& cache, int sequence, int head, Span wanted) {
    const int size = cache.head_size, count = wanted.end - wanted.begin, padded = round_up(count, kLanes);
    const int64_t first = cache.index(sequence, head, wanted.begin);
    const auto widen_rows = [&](const void* stored, const float* scales, float* rows, float* own_scales) {
      const Element* elements = static_cast<const Element*>(stored) + first * size;
      for (int i = 0; i < count * size; i += kLanes) store(rows + i, load_reals(elements + i));
      std::fill(rows + count * size, rows + padded * size, 0.0f);
      for (int p = 0; p < padded; ++p) own_scales[p] = scales && p < count ? scales[first + p] : 1.0f;
    };
    positions = wanted;
    widen_rows(cache.keys, cache.key_scales, keys, key_scales);
    widen_rows(cache.values, cache.value_scales, values, value_scales);
    for (int p = 0; p < count; ++p) {
      if (sizeof(Element) == 1 ? !std::isfinite(value_scales[p]) : !all_finite(values + p * size, size)) {
        // Even a weight of zero would carry this value to earlier queries, whose results other prompts may reuse.
        // A key's NaN reaches only those that see it.
        std::fill_n(values + p * size, size, 0.0f);
        value_scales[p] = 1, key_scales[p] = std::numeric_limits<float>::quiet_NaN();
      }
    }
  }

  static bool all_finite(const float* row, int size) {
    Reals zeros = {};
    for (int d = 0; d < size; d += kLanes) zeros = fma(load(row + d), Reals{}, zeros);
    return !any(zeros != 0);
  }
};

// The queries of one cache head are numbered by row, and within a row by head. A tile holds a run of them.
class QueryTile {
 public:
  QueryTile() {}  // An implicit one would be compiled for the baseline target.

  // `vectors` has room for twice the head size.
  void open(const Attention& op, int head, int first, QueryVectors* vectors) {
    const int size = op.cache.head_size, group = op.queries.columns / size / op.cache.heads;
    queries_ = vectors, sums_ = vectors + size;
    count_ = std::min(kTileQueries, op.queries.rows * group - first);
    for (int i = 0; i < kTileQueries; ++i) {
      const int number = first + std::min(i, count_ - 1), row = number / group;
      const int column = (head * group + number % group) * size;
      for (int d = 0; d < size; ++d) queries_[d][i / kLanes][i % kLanes] = op.queries[row][column + d];
      outs_[i] = op.out[row] + column;
      lasts_[i / kLanes][i % kLanes] = op.rows[row].position;
    }
    const int earliest = lasts_[0][0], latest = lasts_[kTileVectors - 1][kLanes - 1];
    window_ = op.window ? op.window : latest + 1;
    seen_by_any = {std::max(0, earliest + 1 - window_), latest + 1};
    seen_by_all_ = {latest + 1 - window_, earliest + 1};
    std::fill_n(sums_[0], size * kTileVectors, Reals{});
    std::fill_n(softmaxes_, kTileVectors, Softmax{});
  }

  void attend(const Attention& op, const WideChunk& chunk) {
    const int size = op.cache.head_size, begin = chunk.positions.begin;
    const int count = round_up(std::min(chunk.positions.end, seen_by_any.end) - begin, kLanes);
    if (count <= 0 || chunk.positions.end <= seen_by_any.begin) return;
    QueryVectors weights[kChunkPositions], bests, earlier, own;
    score(op, chunk, count, weights, bests);
    for (int v = 0; v < kTileVectors; ++v) {
      Reals masses[kLanes] = {};
      for (int first = 0; first < count; first += kLanes) {
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          const Reals weight = exp(weights[first + lane][v] - bests[v]);
          masses[lane] += weight;
          weights[first + lane][v] = weight * chunk.value_scales[first + lane];
        }
      }
      // The order of sum_lanes(), which gives the same sum from whichever lane the positions are counted.
      for (int half = kLanes / 2; half; half /= 2) {
        for (int lane = 0; lane < half; ++lane) masses[lane] += masses[lane + half];
      }
      std::tie(earlier[v], own[v]) = softmaxes_[v].merge(bests[v], masses[0]);
    }
    mix_in(chunk.values, size, count, weights, earlier, own);
  }

  void close(int size) const {
    for (int i = 0; i < count_; ++i) {
      const float factor = 1 / softmaxes_[i / kLanes].mass[i % kLanes];
      for (int d = 0; d < size; ++d) outs_[i][d] = sums_[d][i / kLanes][i % kLanes] * factor;
    }
  }

  Span seen_by_any;

 private:
  // A position that a query does not see scores -inf, and so adds zeros to its sums.
  [[gnu::noinline]] void score(const Attention& op, const WideChunk& chunk, int count, QueryVectors* scores,
                               QueryVectors& bests) const {
    const int size = op.cache.head_size, begin = chunk.positions.begin;
    const float scale = op.scale;
    for (int p = 0; p < count; p += kTileScalars) {
      const TileSums sums = dot_lanes<kLanes>(queries_, chunk.keys + p * size, size, 0);
      UNROLL for (int i = 0; i < kTileScalars; ++i) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) scores[p + i][v] =
            sums.of[i][v] * chunk.key_scales[p + i] * scale;
      }
    }
    const bool sees_all =
        seen_by_all_.begin <= begin && begin + count <= std::min(seen_by_all_.end, chunk.positions.end);
    for (int p = 0; !sees_all && p < count; ++p) {
      for (int v = 0; v < kTileVectors; ++v) {
        const Ints age = begin + p < chunk.positions.end ? lasts_[v] - (begin + p) : splat(-1);
        scores[p][v] = (age >= 0) & (age < window_) ? scores[p][v] : splat(-kInfinity);
      }
    }
    QueryVectors peaks;
    std::fill_n(peaks, kTileVectors, splat(kLeastBest));
    for (int p = 0; p < count; ++p) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) peaks[v] = max(peaks[v], scores[p][v]);
    }
    std::copy_n(peaks, kTileVectors, bests);
  }

  // It is a function of its own, as `score` is, so that no register is lost to what surrounds it.
  [[gnu::noinline]] void mix_in(const float* values, int size, int count, const QueryVectors* weights,
                                const QueryVectors& earlier, const QueryVectors& own) {
    for (int d = 0; d < size; d += kTileScalars) {
      TileSums mixed;
      int p = 0;
      do mixed.add(weights[p], values + p * size + d, 1);
      while (++p < count);
      UNROLL for (int i = 0; i < kTileScalars; ++i) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          sums_[d + i][v] = sums_[d + i][v] * earlier[v] + mixed.of[i][v] * own[v];
        }
      }
    }
  }

  QueryVectors *queries_, *sums_;  // For each element of a head.
  Softmax softmaxes_[kTileVectors];
  Ints lasts_[kTileVectors];  // Each query's own position.
  float* outs_[kTileQueries];
  Span seen_by_all_;
  int count_, window_;
};

// A key bias is left to attention.h.
inline bool suits_prompt_attention(const Attention& op) {
  const auto follows = [&](const Row& row) {
    return row.active && row.sequence == op.rows->sequence && row.position - op.rows->position == &row - op.rows;
  };
  const int queries = op.queries.rows * (op.queries.columns / op.cache.head_size / op.cache.heads);
  return !op.key_bias && 2 * queries > kTileQueries && std::all_of(op.rows, op.rows + op.queries.rows, follows);
}

inline void attend_to_prompt(const Attention& op, Team& team) {
  const Cache& cache = op.cache;
  const int size = cache.head_size,
            tiles = ceil_div(op.queries.rows * (op.queries.columns / size / cache.heads), kTileQueries);
  const int blocks = ceil_div(tiles, kBlockTiles);
  share(team, cache.heads * blocks, 1, [&](Worker& worker) {
    WideChunk chunk(size, worker.scratch);
    QueryVectors* vectors = worker.scratch.take<QueryVectors>(kBlockTiles * 2 * size);
    for_each_claimed(worker, [&](int item) {
      const int head = item / blocks, first_tile = item % blocks * kBlockTiles;
      QueryTile block[kBlockTiles];
      const std::span own(block, std::min(kBlockTiles, tiles - first_tile));
      for (int i = 0; i < int(own.size()); ++i)
        own[i].open(op, head, (first_tile + i) * kTileQueries, vectors + i * 2 * size);
      for (int begin = own.front().seen_by_any.begin, end; begin < own.back().seen_by_any.end; begin = end) {
        end = std::min(round_up(begin + 1, kChunkPositions), own.back().seen_by_any.end);
        if (cache.key_scales) chunk.read<int8_t>(cache, op.rows->sequence, head, {begin, end});
        else chunk.read<uint16_t>(cache, op.rows->sequence, head, {begin, end});
        for (QueryTile& tile : own) tile.attend(op, chunk);
      }
      for (const QueryTile& tile : own) tile.close(size);
    });
  });
}

inline void run(const Attention& op, Team& team) {
  suits_prompt_attention(op) ? attend_to_prompt(op, team) : attend_row_by_row(op, team);
}
