// The GEMV and the GEMM: one loop nest over a panel of weights and a block of rows.

// Adds one step to the sums, kRun words at a time; see operands.h.
template <int kRun, int kRows, typename Decoder>
INLINE void accumulate(const Panel& panel, Decoder& decode, const Operand* x, int64_t step,
                       Ints (&sums)[kRows][kStrips]) {
  panel.prefetch<Decoder::kFetchedLines>(step);
  UNROLL for (int first = 0; first < kStepWords; first += kRun) {
    Ints weights[kStrips][kRun];
    UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      UNROLL for (int i = 0; i < kRun; ++i) weights[strip][i] = decode(panel, strip, step, first + i);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      Ints words[kRun];
      UNROLL for (int i = 0; i < kRun; ++i) words[i] = splat(x[row].words[step * kStepWords + first + i]);
      UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        if constexpr (kRun == 1) sums[row][strip] = dot(sums[row][strip], weights[strip][0], words[0]);
        else sums[row][strip] = dot(sums[row][strip], weights[strip], words);
      }
    }
  }
}

// What the spills of one row add to a strip's sums.
template <typename Decoder>
[[gnu::noinline]] Ints multiply_spills(const Panel& panel, Decoder decode, int strip, std::span<const Spill> spills) {
  Ints sums = {};
  for (const Spill spill : spills) {
    Decoder fresh = decode;
    const auto weights = [&](int word) { return fresh(panel, strip, word / kStepWords, word % kStepWords); };
    if (spill.word >= 2) weights(spill.word - 2);  // A trellis's decoder must have seen the previous line.
    sums = dot(sums, weights(spill.word), splat(spill.bytes));
  }
  return sums;
}

// A product gives the unscaled sums of kRows rows, from first_row on, with one panel. kRows is at most kMostRows.
// Those loops are most of the code, so they are compiled once, and not again into each caller.
template <typename Decoder, int kRun = 1>
struct IntegerProduct {
  // With long runs the registers hold weights, and the sums are added to so seldom that they can lie in memory.
  static constexpr int kMostRows = kRun > 1 ? kMaxDecodeRows : kBlockRows;
  static constexpr bool kDecodesPrompts = Decoder::kDecodesPrompts;
  Decoder decode;
  const Operand* operands;

  IntegerProduct<NoDecoder, kRun> without_decoder() const { return {{}, operands}; }

  template <int kRows>
  [[gnu::noinline]] void sum(const Panel& panel, int first_row, Reals (*out)[kStrips]) const {
    const Operand* x = operands + first_row;
    Ints sums[kRows][kStrips] = {};
    Decoder fresh = decode;
    for (int step = 0; step < panel.steps; ++step) accumulate<kRun>(panel, fresh, x, step, sums);
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        if (kDotSaturates && !x[row].spills.empty()) {
          sums[row][strip] += multiply_spills(panel, decode, strip, x[row].spills);
        }
        out[row][strip] = to_reals(sums[row][strip] - *x[row].offset_sums);
      }
    }
  }
};

struct GroupProduct {
  static constexpr int kMostRows = kBlockRows;
  static constexpr bool kDecodesPrompts = false;
  const uint16_t* group_scales;
  const Operand* operands;

  INLINE Reals scales(const Panel& panel, int strip, int group) const {
    const int64_t first_group = int64_t{panel.tiles[strip * kLanes / kTileRows]} * panel.steps;
    return load_reals(group_scales + (first_group + group) * kTileRows + strip * kLanes % kTileRows);
  }

  template <int kRows>
  [[gnu::noinline]] void sum(const Panel& panel, int first_row, Reals (*out)[kStrips]) const {
    const Operand* x = operands + first_row;
    std::fill_n(out[0], kRows * kStrips, Reals{});
    std::span<const Spill> spills[kRows];
    UNROLL for (int row = 0; row < kRows; ++row) spills[row] = x[row].spills;
    for (int group = 0; group < panel.steps; ++group) {
      Ints sums[kRows][kStrips] = {};
      ByteDecoder decode;
      accumulate<1>(panel, decode, x, group, sums);
      if constexpr (kDotSaturates) {
        UNROLL for (int row = 0; row < kRows; ++row) add_spills(panel, group, spills[row], sums[row]);
      }
      UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        const Reals scale = scales(panel, strip, group);
        UNROLL for (int row = 0; row < kRows; ++row) {
          out[row][strip] = fma(to_reals(sums[row][strip] - x[row].offset_sums[group]), scale, out[row][strip]);
        }
      }
    }
  }

  // Takes a group's spills off the front of `spills`. They join its integer sums, as on targets that have none.
  INLINE static void add_spills(const Panel& panel, int group, std::span<const Spill>& spills, Ints (&sums)[kStrips]) {
    for (; !spills.empty() && spills.front().word / kStepWords == group; spills = spills.subspan(1)) {
      const Spill spill = spills.front();
      UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        sums[strip] = dot(sums[strip], ByteDecoder{}(panel, strip, group, spill.word % kStepWords), splat(spill.bytes));
      }
    }
  }
};

// MXFP4's levels span only 24, so no run of words can overflow, and its operands have no spills.
template <typename Decoder>
struct Mxfp4Product {
  static constexpr int kMostRows = kBlockRows;
  static constexpr bool kDecodesPrompts = Decoder::kDecodesPrompts;
  Decoder decode;
  const uint16_t* group_scales;
  const Operand* operands;

  Mxfp4Product<NoDecoder> without_decoder() const { return {{}, group_scales, operands}; }

  template <int kRows>
  [[gnu::noinline]] void sum(const Panel& panel, int first_row, Reals (*out)[kStrips]) const {
    const Operand* x = operands + first_row;
    const int64_t tile_scales = panel.steps / 2 * kTileRows;
    const uint16_t* exponents[kStrips];
    UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      const int output = panel.first_output(strip);
      exponents[strip] = group_scales + output / kTileRows * tile_scales + output % kTileRows;
    }
    const uint16_t* next_panels = exponents[0] + kPanelTiles * tile_scales;

    Reals totals[kRows][kStrips] = {};
    Decoder fresh = decode;
    for (int group = 0; group < panel.steps; ++group) {
      __builtin_prefetch(next_panels + group * kPanelOutputs / 2, 0, 2);
      Ints sums[kRows][kStrips] = {};
      accumulate<kLongRun>(panel, fresh, x, group, sums);
      UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        const Ints pair = widen(exponents[strip] + group / 2 * kTileRows);
        const auto scale = Reals(Words(pair) << (group % 2 ? 15 : 23) & 0x7F800000);
        UNROLL for (int row = 0; row < kRows; ++row) {
          const Reals sum = to_reals(sums[row][strip] - x[row].offset_sums[group]);
          totals[row][strip] = fma(sum, scale * x[row].group_scales[group], totals[row][strip]);
        }
      }
    }
    std::memcpy(out, totals, sizeof totals);
  }
};

struct FloatProduct {
  static constexpr int kMostRows = kBlockRows;
  static constexpr bool kDecodesPrompts = false;
  const float* const* operands;

  template <int kRows>
  [[gnu::noinline]] void sum(const Panel& panel, int first_row, Reals (*out)[kStrips]) const {
    Reals sums[kRows][kStrips] = {};
    for (int line = 0; line < panel.steps * step_lines(Format::bf16); ++line) {
      panel.prefetch<1>(line);
      UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        const Ints pairs = panel.read(strip, line);
        const Reals even = Reals(pairs << 16), odd = Reals(pairs & ~0xFFFF);
        UNROLL for (int row = 0; row < kRows; ++row) {
          const float* x = operands[first_row + row] + 2 * line;
          sums[row][strip] = fma(odd, splat(x[1]), fma(even, splat(x[0]), sums[row][strip]));
        }
      }
    }
    std::memcpy(out, sums, sizeof sums);
  }
};

INLINE Reals activate(Reals y, Activation activation) {
  switch (activation) {
    case Activation::none: return y;
    case Activation::silu: return y / (1.0f + exp(-y));
    case Activation::gelu_tanh: return y / (1.0f + exp(-1.59576912f * (y + 0.044715f * y * y * y)));
    case Activation::gelu: return y * normal_cdf(y);
  }
  return y;
}

// Comparisons are false for NaN, which therefore passes through.
INLINE Reals apply_gate(ClampedGate clamp, Reals gate, Reals partner) {
  const Reals limit = splat(clamp.limit);
  gate = gate > limit ? limit : gate;
  partner = partner > limit ? limit : partner < -limit ? -limit : partner;
  return gate * sigmoid(gate * clamp.alpha) * (partner + 1.0f);
}

template <typename Value>
INLINE void combine(float* out, Value y, Combine how) {
  store(out, how == Combine::store ? y : how == Combine::add ? load<Value>(out) + y : load<Value>(out) * y);
}

// Writes the first `count` lanes, as far as the output reaches.
INLINE void write_columns(const Matmul& op, int row, int column, Reals y, int count = kLanes) {
  float* out = op.out[row] + column;
  count = std::min(count, op.out.columns - column);
  if (count == kLanes) return combine(out, y, op.combine);
  for (int i = 0; i < count; ++i) combine(out + i, y[i], op.combine);
}

INLINE void finish(const Matmul& op, const Panel& panel, float x_scale, int row, const Reals (&sums)[kStrips],
                   ClampedGate clamp = {}) {
  Reals y[kStrips];
  UNROLL for (int strip = 0; strip < kStrips; ++strip) {
    const int n = panel.first_output(strip);
    y[strip] = sums[strip] * (x_scale * load(op.weight.scales + n));
    if (op.bias) y[strip] += load(op.bias + n);
    if (op.softcap > 0) y[strip] = apply_softcap(y[strip], op.softcap);
    if (!op.gated && strip * kLanes < panel.count * kTileRows) {
      write_columns(op, row, n, activate(y[strip], op.activation));
    }
  }
  if (!op.gated) return;
  // A gated matrix has no wanted_tiles, so the panel's tiles, and their outputs, are adjacent.
  constexpr int kHalf = kTileRows / 2;
  if constexpr (kLanes == kTileRows) unzip_halves(y[0], y[1], kEachLane);
  UNROLL for (int strip = 0; strip < kStrips / 2; ++strip) {
    const Reals gate = y[strip], partner = y[strip + kStrips / 2];
    const Reals result = clamp.limit > 0 ? apply_gate(clamp, gate, partner) : activate(gate, op.activation) * partner;
    write_columns(op, row, panel.tiles[0] * kHalf + strip * kLanes, result, std::min(kLanes, panel.count * kHalf));
  }
}

template <int kRows, typename Product>
INLINE void sum_block(const Product& product, const Panel& panel, int first_row, int rows, Reals (*sums)[kStrips]) {
  if (rows == kRows) return product.template sum<kRows>(panel, first_row, sums);
  if constexpr (kRows > 1) sum_block<kRows - 1>(product, panel, first_row, rows, sums);
}

inline int next_wanted_tile(const Matmul& op, int tile, int end) {
  const int tiles = ceil_div(op.weight.rows, kTileRows);
  for (; op.wanted_tiles && tile < end; ++tile) {
    for (int row = 0; row < op.x.rows; ++row) {
      if (op.wanted_tiles[row * tiles + tile]) return tile;
    }
  }
  return tile;
}

// Takes the next wanted tiles out of `remaining`.
inline Panel take_panel(const Matmul& op, Span& remaining) {
  Panel panel{.count = 0, .steps = count_steps(op.weight)};
  for (int i = 0; i < kPanelTiles; ++i) {
    if (remaining.begin < remaining.end) {
      panel.tiles[panel.count++] = remaining.begin;
      remaining.begin = next_wanted_tile(op, remaining.begin + 1, remaining.end);
    }
    panel.tiles[i] = panel.tiles[panel.count - 1];
  }
  for (int strip = 0; strip < kStrips; ++strip) {
    panel.strips[strip] =
        tile_data(op.weight, panel.tiles[strip * kLanes / kTileRows]) + 4 * strip * kLanes % kLineBytes;
  }
  panel.ahead = tile_data(op.weight, remaining.begin);
  for (const int tile : panel.tiles) __builtin_prefetch(op.weight.scales + tile * kTileRows);
  return panel;
}

inline int panel_count(const Matrix& weight) { return ceil_div(weight.rows, kPanelOutputs); }

// Multiplies some rows by a panel. `write(row, sums)` gets each one's unscaled results.
template <typename Product, typename Write>
INLINE void multiply_panel(const Product& product, const Panel& panel, Span rows, std::byte* spare, Write write) {
  constexpr int kMostRows = Product::kMostRows;
  if constexpr (Product::kDecodesPrompts) {
    if (rows.end - rows.begin > 2 * kMostRows) {
      return multiply_panel(product.without_decoder(), decode_panel(panel, product.decode, spare), rows, spare, write);
    }
  }
  for (int first = rows.begin; first < rows.end; first += kMostRows) {
    const int count = std::min(kMostRows, rows.end - first);
    Reals sums[kMostRows][kStrips];
    sum_block<kMostRows>(product, panel, first, count, sums);
    for (int row = 0; row < count; ++row) write(first + row, sums[row]);
  }
}

inline std::byte* take_spare_panel(const Matrix& weight, Scratch& scratch) {
  return scratch.take<std::byte>(kPanelOutputs * round_up(weight.columns, kTileColumns));
}

template <typename Product>
[[gnu::noinline]] void multiply(const Matmul op, const Product& product,
                                Worker& worker) {  // A copy, which no store can alias.
  const int tiles = ceil_div(op.weight.rows, kTileRows);
  std::byte* spare = take_spare_panel(op.weight, worker.scratch);
  for (Span claimed; claimed = worker.claim(), claimed.begin < claimed.end;) {
    Span remaining = {claimed.begin * kPanelTiles, std::min(claimed.end * kPanelTiles, tiles)};
    remaining.begin = next_wanted_tile(op, remaining.begin, remaining.end);
    while (remaining.begin < remaining.end) {
      const Panel panel = take_panel(op, remaining);
      const auto write = [&](int row, const Reals(&sums)[kStrips]) { finish(op, panel, op.x.scales[row], row, sums); };
      multiply_panel(product, panel, {0, op.x.rows}, spare, write);
    }
  }
}

template <Format kFormat, typename Use>
INLINE void use_codebook_product(const Matrix& weight, const Operand* operands, Use use) {
  using Decoder = CodebookDecoder<kFormat>;
  if (weight_range(weight).allows_long_runs()) use(IntegerProduct<Decoder, kLongRun>{Decoder(weight), operands});
  else use(IntegerProduct<Decoder>{Decoder(weight), operands});
}

// A trellis's levels always allow long runs.
template <Format kFormat, typename Use>
INLINE void use_trellis_product(const Matrix& weight, const Operand* operands, Use use) {
  using Decoder = TrellisDecoder<kFormat>;
  use(IntegerProduct<Decoder, kLongRun>{Decoder(weight), operands});
}

// Calls use() with the product for the weight's format.
template <typename Use>
INLINE void with_product(const Activations& x, const Matrix& weight, Scratch& scratch, Use use) {
  if (weight.format == Format::bf16) {
    const float** rows = scratch.take<const float*>(x.rows);
    const int64_t stride = round_up(x.columns, kTileColumns);
    for (int row = 0; row < x.rows; ++row) rows[row] = static_cast<const float*>(x.values) + row * stride;
    return use(FloatProduct{rows});
  }
  const Operand* operands = prepare_operands(x, weight, scratch);
  if (weight.format == Format::int8_groups) return use(GroupProduct{weight.group_scales, operands});
  if (weight.format == Format::mxfp4) {
    using Decoder = CodebookDecoder<Format::codebook4>;
    return use(Mxfp4Product<Decoder>{Decoder(weight), weight.group_scales, operands});
  }
  if (weight.format == Format::int8) return use(IntegerProduct<ByteDecoder>{{}, operands});
  if (weight.format == Format::trellis4) return use_trellis_product<Format::trellis4>(weight, operands, use);
  if (weight.format == Format::trellis3) return use_trellis_product<Format::trellis3>(weight, operands, use);
  if (weight.format == Format::codebook5) return use_codebook_product<Format::codebook5>(weight, operands, use);
  use_codebook_product<Format::codebook4>(weight, operands, use);
}

inline int grain_of_panels(int panels, const Team& team) { return std::max(1, panels / (16 * team.threads())); }

inline void run(const Matmul& op, Team& team) {
  const int panels = panel_count(op.weight);
  share(team, panels, grain_of_panels(panels, team), [&](Worker& worker) {
    with_product(op.x, op.weight, worker.scratch, [&](const auto& product) { multiply(op, product, worker); });
  });
}

// Lets a thread that waits for the small ops ahead of a product spend the time on fetching its weights.
inline void announce(const Matmul* next, Team& team) {
  if (!next || next->wanted_tiles) return team.announce(nullptr, 0);
  const std::byte* begin = tile_data(next->weight, 0);
  team.announce(begin, tile_data(next->weight, ceil_div(next->weight.rows, kTileRows)) - begin);
}
