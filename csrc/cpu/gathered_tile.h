// A tile of the blocks that a row has chosen. They are copied into a cache of one tile, which Int8Tile or Bf16Tile
// reads.

constexpr int kTileBlocks = kTilePositions / kBlockPositions;

template <typename Tile>
class GatheredTile {
 public:
  struct Buffer {
    Attention staged;  // The op, over the cache of one tile.
    typename Tile::Buffer of_tile;
  };

  static void prepare_query(const Attention& op, QueryBlock& block, int q) { Tile::prepare_query(op, block, q); }

  static Buffer take_buffer(const Attention& op, Scratch& scratch) {
    Buffer buffer{op, Tile::take_buffer(op, scratch)};
    Cache& cache = buffer.staged.cache;
    cache.keys = scratch.take<Element>(kTilePositions * cache.head_size);
    cache.values = scratch.take<Element>(kTilePositions * cache.head_size);
    if constexpr (kIsInt8) {
      cache.key_scales = scratch.take<float>(kTilePositions);
      cache.value_scales = scratch.take<float>(kTilePositions);
    }
    return buffer;
  }

  INLINE GatheredTile(const Attention& op, const TilePlace& place, const Buffer& buffer)
      : visible_{op.first_counted(place.row) - place.first_position,
                 op.last_counted(place.row) + 1 - place.first_position},
        tile_(buffer.staged, gather(op, place, buffer.staged.cache), buffer.of_tile) {}

  template <int kQueries>
  INLINE void score(const QueryBlock& block, TileTable& scores) const {
    tile_.template score<kQueries>(block, scores);
    for_each_hidden([&](int place) {
      for (int q = 0; q < kQueries; ++q) scores.of[q][place] = -kInfinity;
    });
  }

  template <int kQueries>
  INLINE void add_to(Totals& totals, const QueryBlock& block, TileTable& scores) const {
    tile_.template add_to<kQueries>(totals, block, scores);
  }

 private:
  static constexpr bool kIsInt8 = std::is_same_v<Tile, Int8Tile>;
  using Element = std::conditional_t<kIsInt8, int8_t, uint16_t>;
  using BlockIndices = int64_t[kTileBlocks];  // In the cache, of each block's first position.

  static int place_of(int block, int token) { return token * kQuarterPositions + block; }

  // Calls visit(place in the tile) for each position that the row does not see.
  template <typename Visit>
  INLINE void for_each_hidden(Visit visit) const {
    for (int i = 0; i < visible_.begin; ++i) visit(place_of(i / kBlockPositions, i % kBlockPositions));
    for (int i = visible_.end; i < kTilePositions; ++i) visit(place_of(i / kBlockPositions, i % kBlockPositions));
  }

  // Fills the staged cache, and returns where its tile lies. The last block stands in for those past it.
  [[gnu::noinline]] TilePlace gather(const Attention& op, const TilePlace& place, const Cache& staged) const {
    BlockIndices indices;
    for (int block = 0; block < kTileBlocks; ++block) {
      const int first = place.first_position + std::min(block, (visible_.end - 1) / kBlockPositions) * kBlockPositions;
      indices[block] = op.cache.index(op.rows[place.row].sequence, place.head, op.position_of(place.row, first));
    }
    if constexpr (kIsInt8) gather_int8(op.cache, indices, staged);
    else gather_bf16(op.cache, indices, staged);
    return {.first_position = place.first_position, .wanted = {0, kTilePositions}};
  }

  INLINE void gather_int8(const Cache& cache, const BlockIndices& indices, const Cache& staged) const {
    const int size = cache.head_size, block_bytes = kBlockPositions * size;
    for (int block = 0; block < kTileBlocks; ++block) {
      prefetch(cache.indexed_key_level(indices[block], 0), block_bytes);
      for (int token = 0; token < kBlockPositions; ++token) {
        staged.key_scales[place_of(block, token)] = cache.key_scales[indices[block] + token];
        staged.value_scales[place_of(block, token)] = cache.value_scales[indices[block] + token];
      }
      const int8_t* values = cache.indexed_value_level(indices[block], 0);
      int8_t* row = staged.value_level(block, 0);
      for (int at = 0; at < block_bytes; at += sizeof(Ints)) store(row + at, load<Ints>(values + at));
    }
    for_each_hidden([&](int place) { staged.value_scales[place] = 0; });
    for (int first = 0; first < kTilePositions; first += kLanes) transpose_keys(cache, indices, first, staged);
  }

  // Those of a vector of places, which all lie in one quarter of the tile.
  INLINE static void transpose_keys(const Cache& cache, const BlockIndices& indices, int first, const Cache& staged) {
    const int words = cache.head_size / 4, token = first / kQuarterPositions;
    const int8_t* keys[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) {
      keys[i] = cache.indexed_key_level(indices[first % kQuarterPositions + i] + token, 0);
    }
    int8_t* columns = staged.key_level(first, 0);
    int word = 0;
    for (; word + kLanes <= words; word += kLanes) {
      Ints square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<Ints>(keys[i] + 4 * word);
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) store(columns + 4 * (word + i) * kTilePositions, square[i]);
    }
    for (; word < words; ++word) {
      for (int i = 0; i < kLanes; ++i) std::memcpy(columns + 4 * (word * kTilePositions + i), keys[i] + 4 * word, 4);
    }
  }

  INLINE void gather_bf16(const Cache& cache, const BlockIndices& indices, const Cache& staged) const {
    const int size = cache.head_size;
    const auto row = [&](void* table, int64_t index) { return static_cast<uint16_t*>(table) + index * size; };
    for (int block = 0; block < kTileBlocks; ++block) {
      // A cache without a page table may end within the row's own block.
      const int tokens = std::clamp(visible_.end - block * kBlockPositions, 0, kBlockPositions);
      for (int token = 0; token < kBlockPositions; ++token) {
        const int64_t index = indices[block] + (token < tokens ? token : 0);
        std::copy_n(row(cache.keys, index), size, row(staged.keys, place_of(block, token)));
        std::copy_n(row(cache.values, index), size, row(staged.values, place_of(block, token)));
      }
    }
    for_each_hidden([&](int place) { std::fill_n(row(staged.values, place), size, 0); });
  }

  const Span visible_;  // Of the row's positions, counted from this tile's first.
  const Tile tile_;
};
