// Where a matrix's weights lie, and how each format's become the bytes that dot() multiplies.
//
// A tile is a run of 64-byte lines, each with one word from each of 16 rows (orbitquant/formats/layouts.py). So a
// vector lane is an output, an activation word is broadcast, and a decoded vector serves every row.

constexpr int kLineBytes = 64;
constexpr int kPanelTiles = kLanes == kTileRows ? 2 : 1;
constexpr int kPanelOutputs = kPanelTiles * kTileRows;
constexpr int kStrips = kPanelOutputs / kLanes;       // Vectors across a panel.
constexpr int kBlockRows = kRegisters / 2 / kStrips;  // Their sums fill half the registers.

// The integer products go through a row in steps of 32 columns, which are 8 words of activations.
constexpr int kStepWords = kGroupColumns / 4;

constexpr int step_lines(Format format) {
  switch (format) {
    case Format::trellis3: return 3;
    case Format::trellis4:
    case Format::mxfp4:
    case Format::codebook4: return 4;
    case Format::codebook5: return 5;
    case Format::bf16: return 16;
    default: return 8;
  }
}

inline int count_steps(const Matrix& weight) { return round_up(weight.columns, kTileColumns) / kGroupColumns; }

inline const std::byte* tile_data(const Matrix& weight, int tile) {
  const int lines = count_steps(weight) * step_lines(weight.format);
  return static_cast<const std::byte*>(weight.data) + int64_t{tile} * lines * kLineBytes;
}

struct Panel {
  int tiles[kPanelTiles];  // Past `count`, the last one again.
  int count;
  int steps;
  const std::byte* strips[kStrips];
  const std::byte* ahead;  // What to prefetch while reading this panel.

  INLINE int first_output(int strip) const {
    return tiles[strip * kLanes / kTileRows] * kTileRows + strip * kLanes % kTileRows;
  }
  INLINE Ints read(int strip, int64_t line) const { return load<Ints>(strips[strip] + line * kLineBytes); }

  template <int kLines>
  INLINE void prefetch(int64_t step) const {
    UNROLL for (int line = 0; line < kLines * kPanelTiles; ++line) {
      __builtin_prefetch(ahead + (step * kLines * kPanelTiles + line) * kLineBytes, 0, 2);
    }
  }
};

// The weight's 16 levels with the offset that dot() needs, in every 16 bytes of a vector.
INLINE Ints offset_table(const Matrix& weight) {
  uint8_t levels[16];
  const int offset = weight_range(weight).offset;
  for (int code = 0; code < 16; ++code) levels[code] = uint8_t(weight.codebook[code] + offset);
  return repeat_16_bytes(levels);
}

// A decoder gives the weights that dot() multiplies by one word of a step. It fetches kFetchedLines ahead each step.
// A fresh copy is asked for each strip's words in their order.
template <Format kFormat>
struct CodebookDecoder {
  static constexpr int kFetchedLines = step_lines(kFormat);
  // With AVX-512, a lookup costs so little that decoding a prompt's panel beforehand was measured to gain nothing.
  static constexpr bool kDecodesPrompts = kLanes < 16;
  Ints table;
  Bytes twice_offset;

  explicit CodebookDecoder(const Matrix& weight)
      : table(offset_table(weight)), twice_offset(uint8_t(2 * weight_range(weight).offset) + Bytes{}) {}

  INLINE Ints operator()(const Panel& panel, int strip, int64_t step, int word) const {
    const int line = word / 2, nibble_shift = word % 2 * 4;
    const Ints nibbles = panel.read(strip, step * kFetchedLines + line) >> nibble_shift & 0x0F0F0F0F;
    const auto levels = Bytes(lookup(table, nibbles));
    if constexpr (kFormat == Format::codebook4) return Ints(levels);
    const auto signs = SignedBytes(panel.read(strip, step * kFetchedLines + 4) << (7 - nibble_shift - line));
    return Ints(signs < 0 ? twice_offset - levels : levels);
  }
};

template <Format kFormat>
struct TrellisDecoder {
  static constexpr int kFetchedLines = step_lines(kFormat);
  static constexpr bool kDecodesPrompts = true;
  Ints table;
  Bytes earlier[kStrips][2] = {};  // The nibbles of the previous line: those of even columns, and of odd ones.

  explicit TrellisDecoder(const Matrix& weight) : table(offset_table(weight)) {}

  INLINE Ints operator()(const Panel& panel, int strip, int64_t step, int word) {
    constexpr int32_t kUsedBits = kFormat == Format::trellis3 ? 0x0E0E0E0E : 0x0F0F0F0F;
    const Ints nibbles = read_line(panel, strip, step, word / 2) >> word % 2 * 4 & kUsedBits;
    const Bytes levels = Bytes(lookup(table, nibbles)) + earlier[strip][word % 2];
    earlier[strip][word % 2] = Bytes(nibbles);
    return Ints(levels);
  }

  // At 3 bits, the fourth line lies in the lowest bits of the other three's nibbles.
  INLINE static Ints read_line(const Panel& panel, int strip, int64_t step, int line) {
    if (line < kFetchedLines) return panel.read(strip, step * kFetchedLines + line);
    Ints gathered = {};
    UNROLL for (int source = 0; source < 3; ++source) {
      gathered |= (panel.read(strip, step * kFetchedLines + source) & 0x11111111) << (source + 1);
    }
    return gathered;
  }
};

struct ByteDecoder {
  static constexpr int kFetchedLines = kStepWords;
  static constexpr bool kDecodesPrompts = false;
  INLINE Ints operator()(const Panel& panel, int strip, int64_t step, int word) const {
    return panel.read(strip, step * kStepWords + word) ^ int32_t(kSignedWeights ? 0 : 0x80808080);
  }
};

// For a panel that decode_panel() has made.
struct NoDecoder {
  static constexpr int kFetchedLines = 0;
  static constexpr bool kDecodesPrompts = false;
  INLINE Ints operator()(const Panel& panel, int strip, int64_t step, int word) const {
    return panel.read(strip, step * kStepWords + word);
  }
};

// Decodes a panel once for all the rows of a prompt, into `lines` of a tile's layout.
template <typename Decoder>
INLINE Panel decode_panel(const Panel& panel, Decoder decode, std::byte* lines) {
  Panel decoded = panel;
  std::byte* strips[kStrips];
  for (int strip = 0; strip < kStrips; ++strip) {
    const int offset = 4 * strip * kLanes;
    decoded.strips[strip] = strips[strip] =
        lines + offset / kLineBytes * panel.steps * kStepWords * kLineBytes + offset % kLineBytes;
  }
  for (int step = 0; step < panel.steps; ++step) {
    panel.prefetch<Decoder::kFetchedLines>(step);
    UNROLL for (int word = 0; word < kStepWords; ++word) {
      UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        store(strips[strip] + (step * kStepWords + word) * kLineBytes, decode(panel, strip, step, word));
      }
    }
  }
  return decoded;
}
