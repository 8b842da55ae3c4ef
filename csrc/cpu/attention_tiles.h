// One tile of the cache against a block of queries, for each type of cache.
//
// Scores have a position in each lane, and weighted values an element of the head. So both are plain matrix products
// with a broadcast operand, a step runs the same loops as a prompt, and no sum depends on the number of lanes.

constexpr int kPanelVectors = kRegisters / 2 / kBlockQueries;  // A block's sums fill half the registers.

// Up to four queries that read the same cache head of the same sequence.
struct QueryBlock {
  // Strides are constants, so that the inner loops need one pointer for all four.
  static constexpr int kFactorStride = kFactorPlanes * kMaxHeadSize / 4 + kStrands;

  int count;
  Span visible[kBlockQueries];
  Span seen_by_any, seen_by_all;
  const float* queries[kBlockQueries];
  const float* bias_factors[kBlockQueries];
  // Only for an INT8 cache.
  float scales[kBlockQueries];
  alignas(64) int32_t factors[kBlockQueries * kFactorStride];
};

// Where a tile lies.
struct TilePlace {
  int first_position;
  Span wanted;    // The part of it that any query sees, counted from its start.
  int64_t index;  // In the cache, of its first position.
  int64_t next;   // That of the tile that is likely to be read next.
  int row, head;  // For GatheredTile: whose blocks it has, and in which cache head.
};

// Calls visit<kVectors>(column) for panels that cover a multiple of 16 columns.
template <typename Visit>
INLINE void for_each_panel(int columns, Visit visit) {
  int column = 0;
  for (; column + kPanelVectors * kLanes <= columns; column += kPanelVectors * kLanes) {
    visit.template operator()<kPanelVectors>(column);
  }
  if constexpr (kPanelVectors * kLanes > 16) {
    for (; column < columns; column += kLanes) visit.template operator()<1>(column);
  }
}

// Calls write(q, column, the sum over rows of factors[q][row] * table[row][column...]), with the terms added in order.
template <int kQueries, typename Element, typename Write>
INLINE void multiply_floats(const Element* table, int columns, Span rows, const float* const* factors, Write write) {
  for_each_panel(columns, [&]<int kVectors>(int column) {
    Reals sums[kQueries][kVectors] = {};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Reals elements = load_reals(table + row * columns + column + v * kLanes);
        UNROLL for (int q = 0; q < kQueries; ++q) sums[q][v] = fma(elements, splat(factors[q][row]), sums[q][v]);
      }
    }
    UNROLL for (int q = 0; q < kQueries; ++q) {
      UNROLL for (int v = 0; v < kVectors; ++v) write(q, column + v * kLanes, sums[q][v]);
    }
  });
}

// Turns a tile's rows of float32 or BF16 into float32 [width][64]. Only the wanted rows need exist.
// Meanwhile as many rows from `ahead` on are fetched.
template <typename Element>
INLINE void transpose_tile(const Element* rows, int width, Span wanted, const Element* ahead, float* columns) {
  constexpr int kPerWord = 4 / sizeof(Element);
  const int words = width / kPerWord;
  for (int first = 0; first < kTilePositions; first += kLanes) {
    for (int word = 0; word < words; word += kLanes) {
      const int count = std::min(kLanes, words - word);
      prefetch(ahead + first * width + word * kPerWord * kLanes, kPerWord * kLanes * kLanes);
      Ints square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        const Element* source = rows + std::clamp(first + i, wanted.begin, wanted.end - 1) * width + word * kPerWord;
        square[i] = count == kLanes ? load<Ints>(source) : load_words(source, count);
      }
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) {
        float* target = columns + (word + i) * kPerWord * kTilePositions + first;
        store(target, kPerWord == 1 ? square[i] : square[i] << 16);
        if constexpr (kPerWord == 2) store(target + kTilePositions, square[i] & ~0xFFFF);
      }
    }
  }
}

inline float* take_transposed_tile(int width, Scratch& scratch) {
  return scratch.take<float>(round_up(width, 2 * kLanes) * kTilePositions);
}

// Adds the key bias's share to the scores. `angles` is the tile's part of the RoPE table, transposed.
template <int kQueries>
[[gnu::noinline, gnu::flatten]] void add_bias_scores(const Attention& op, const QueryBlock& block, const float* angles,
                                                     TileTable& scores) {
  const Reals scale = splat(op.log2_scale());
  const auto add = [&](int q, int position, Reals share) {
    store(scores.of[q] + position, fma(share, scale, load(scores.of[q] + position)));
  };
  multiply_floats<kQueries>(angles, kTilePositions, {0, 2 * op.rope.pairs}, block.bias_factors, add);
}

inline bool sees_whole_tile(const QueryBlock& block, int first_position) {
  return block.seen_by_all.begin <= first_position && first_position + kTilePositions <= block.seen_by_all.end;
}

// Copies a tile's numbers, with `filler` where a query does not see the position.
INLINE void mask(const float* source, int first_position, Span visible, float filler, float* target) {
  for (int p = 0; p < kTilePositions; p += kLanes) {
    const Ints positions = lane_numbers(kEachLane) + (first_position + p);
    const auto is_visible = (positions >= visible.begin) & (positions < visible.end);
    store(target + p, is_visible ? load(source + p) : splat(filler));
  }
}

class Int8Tile {
 public:
  using Buffer = float*;

  static void prepare_query(const Attention& op, QueryBlock& block, int q) {
    const int size = op.cache.head_size;
    alignas(64) int8_t levels[kMaxHeadSize] = {};
    block.scales[q] = rotate_and_quantize(op.cache, block.queries[q], levels) * op.integer_scale();
    for (int word = 0; word < size / 4; word += kLanes) {
      int32_t* factors = block.factors + q * QueryBlock::kFactorStride + word;
      TileProduct<int8_t>::store_factors(load<Ints>(levels + 4 * word), factors, size / 4);
    }
  }

  static float* take_buffer(const Attention&, Scratch&) { return nullptr; }

  INLINE Int8Tile(const Attention& op, const TilePlace& place, float*)
      : size_(op.cache.head_size),
        first_position_(place.first_position),
        keys_(op.cache.key_level(place.index, 0), size_ / 4, kTilePositions),
        values_(op.cache.value_level(place.index, 0), kQuarterPositions, size_),
        key_scales_(op.cache.key_scales + place.index),
        value_scales_(op.cache.value_scales + place.index),
        next_keys_(op.cache.key_level(place.next, 0)),
        next_values_(op.cache.value_level(place.next, 0)) {
    prefetch(op.cache.key_scales + place.next, kTilePositions);
    prefetch(op.cache.value_scales + place.next, kTilePositions);
  }

  template <int kQueries>
  [[gnu::noinline, gnu::flatten]] void score(const QueryBlock& block, TileTable& __restrict scores) const {
    for_each_panel(kTilePositions, [&]<int kVectors>(int position) {
      // Positions that nobody sees are masked, whatever their scores.
      if (first_position_ + position >= block.seen_by_any.end) return;
      Ints sums[kQueries][kVectors];
      keys_.multiply(position, block.factors, QueryBlock::kFactorStride, next_keys_ + position * size_, sums);
      UNROLL for (int q = 0; q < kQueries; ++q) {
        UNROLL for (int v = 0, p = position; v < kVectors; ++v, p += kLanes) {
          store(scores.of[q] + p, to_reals(sums[q][v]) * load(key_scales_ + p) * block.scales[q]);
        }
      }
    });
  }

  // Adds the tile to the totals. It overwrites the scores.
  template <int kQueries>
  INLINE void add_to(Totals& totals, const QueryBlock& block, TileTable& scores) const {
    TileTable masked_scales;
    const bool sees_all = sees_whole_tile(block, first_position_);
    for (int q = 0; !sees_all && q < kQueries; ++q) {
      mask(value_scales_, first_position_, block.visible[q], 0, masked_scales.of[q]);
    }
    const float* scales = sees_all ? value_scales_ : masked_scales.of[0];
    const int scale_stride = sees_all ? 0 : kTilePositions;

    // Weights are compared as integers, among which NaN is the largest, so it reaches the sums.
    Words peaks[kBlockQueries];
    std::fill_n(peaks, kBlockQueries, Words(splat(kLeastPeak)));
    const Denominator own = exponentiate<kQueries>(scores, [&](int q, int position, Reals chances) {
      const Reals weights = chances * load(scales + q * scale_stride + position);
      peaks[q] = max(peaks[q], Words(weights));
      return weights;
    });
    const auto peak = Reals(reduce_each(peaks, Max{}));

    alignas(64) int32_t factors[kQueries * kWeightStride];
    const Reals levels_per_unit = 255.0f / peak;
    UNROLL for (int q = 0; q < kQueries; ++q)
        round_weights(scores.of[q], levels_per_unit[q], factors + q * kWeightStride);
    const Rescaling rescaling = totals.denominator.add(own);
    mix<kQueries>(factors, {rescaling.earlier, peak * (1.0f / 255) * rescaling.own}, totals.sums);
  }

 private:
  static constexpr int kWeightStride = kFactorPlanes * kQuarterPositions;

  // A word of values holds a position from each quarter of the tile, so packing needs no shuffle.
  INLINE static void round_weights(const float* weights, float levels_per_unit, int32_t* factors) {
    UNROLL for (int p = 0; p < kQuarterPositions; p += kLanes) {
      // Adding 2^23 leaves the level in the lowest byte, and zeros in the next two.
      const auto level = [&](int quarter) {
        return Words(fma(load(weights + quarter * kQuarterPositions + p), splat(levels_per_unit), splat(0x1p23f)));
      };
      const Words bytes = (level(0) & 0xFF) | level(1) << 8 | level(2) << 16 | level(3) << 24;
      TileProduct<uint8_t>::store_factors(Ints(bytes), factors + p, kQuarterPositions);
    }
  }

  template <int kQueries>
  [[gnu::noinline, gnu::flatten]] void mix(const int32_t* factors, const Rescaling& rescaling,
                                           float* __restrict totals) const {
    for_each_panel(size_, [&]<int kVectors>(int column) {
      Ints sums[kQueries][kVectors];
      values_.multiply(column, factors, kWeightStride, next_values_ + column * kTilePositions, sums);
      UNROLL for (int q = 0; q < kQueries; ++q) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          float* total = totals + q * size_ + column + v * kLanes;
          store(total, fma(to_reals(sums[q][v]), splat(rescaling.own[q]), load(total) * rescaling.earlier[q]));
        }
      }
    });
  }

  const int size_, first_position_;
  const TileProduct<int8_t> keys_;
  const TileProduct<uint8_t> values_;
  const float *key_scales_, *value_scales_;
  const int8_t *next_keys_, *next_values_;
};

// The same order of tiles and segments, but products in float32 and weights that are not rounded.
class Bf16Tile {
 public:
  using Buffer = float*;

  static void prepare_query(const Attention&, QueryBlock&, int) {}

  static float* take_buffer(const Attention& op, Scratch& scratch) {
    return take_transposed_tile(op.cache.head_size, scratch);
  }

  INLINE Bf16Tile(const Attention& op, const TilePlace& place, float* buffer)
      : size_(op.cache.head_size),
        first_position_(place.first_position),
        scale_(op.log2_scale()),
        keys_(buffer),
        values_(static_cast<const uint16_t*>(op.cache.values) + place.index * size_),
        next_keys_(static_cast<const uint16_t*>(op.cache.keys) + place.next * size_) {
    const uint16_t* keys = static_cast<const uint16_t*>(op.cache.keys) + place.index * size_;
    transpose_tile(keys, size_, place.wanted, values_, buffer);
  }

  template <int kQueries>
  [[gnu::noinline, gnu::flatten]] void score(const QueryBlock& block, TileTable& __restrict scores) const {
    multiply_floats<kQueries>(keys_, kTilePositions, {0, size_}, block.queries, [&](int q, int position, Reals sums) {
      if (q == 0) prefetch(next_keys_ + position * size_, kLanes * size_);
      store(scores.of[q] + position, sums * scale_);
    });
  }

  template <int kQueries>
  INLINE void add_to(Totals& totals, const QueryBlock& block, TileTable& scores) const {
    const Denominator own = exponentiate<kQueries>(scores, [&](int, int, Reals chances) { return chances; });
    const Rescaling rescaling = totals.denominator.add(own);
    if (sees_whole_tile(block, first_position_)) {
      return mix<kQueries>(scores, 0, {0, kTilePositions}, rescaling, totals.sums);
    }
    // Each query reads only what it sees, since even a weight of zero would carry a NaN into its sums.
    for (int q = 0; q < kQueries; ++q) {
      const Span visible = block.visible[q];
      const Span own_rows = {std::max(visible.begin - first_position_, 0),
                             std::min(visible.end - first_position_, kTilePositions)};
      mix<1>(scores, q, own_rows, rescaling, totals.sums);
    }
  }

 private:
  template <int kQueries>
  [[gnu::noinline, gnu::flatten]] void mix(const TileTable& weights, int first_query, Span rows,
                                           const Rescaling& rescaling, float* __restrict totals) const {
    const float* factors[kQueries];
    UNROLL for (int q = 0; q < kQueries; ++q) factors[q] = weights.of[first_query + q];
    multiply_floats<kQueries>(values_, size_, rows, factors, [&](int offset, int column, Reals sums) {
      const int q = first_query + offset;
      float* total = totals + q * size_ + column;
      store(total, fma(sums, splat(rescaling.own[q]), load(total) * rescaling.earlier[q]));
    });
  }

  const int size_, first_position_;
  const float scale_;
  const float* keys_;
  const uint16_t *values_, *next_keys_;
};
