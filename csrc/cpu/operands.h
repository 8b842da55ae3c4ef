// INT8 activations, rearranged for the unsigned-by-signed byte product that x86 has.
//
// Weights get an offset that makes them unsigned, and offset * sum(x) is taken off again. Without
// VNNI the product saturates when a pair of bytes sums past 16 bits. The usual cure moves each weight's
// sign onto x, at a third more work for every product. But rotated activations are Gaussian, so only about
// one word in two hundred is large enough to saturate. Such a word is halved here, and its other half, a
// spill, is multiplied after the main loop. The sums stay exact whatever the input.
//
// Widening those 16-bit sums takes a second multiplication. A codebook of small levels leaves room to add up a run of
// words first, and to widen once. From a run that could overflow, whole words are spilled until it cannot.

constexpr int kLongRun = kDotSaturates ? 4 : 1;

struct Spill {
  int32_t word, bytes;
};

struct Operand {
  const int32_t* words;  // For a codebook, each two hold the even then the odd of 8 columns, as the nibbles do.
  std::span<const Spill> spills;
  const int32_t* offset_sums;  // What the weights' offset adds: in all, or to each group of 32 columns.
  const float* group_scales;   // Only for mxfp4.
};

// Decoded weights are level + offset, at most `largest`. ARM's product is signed, and needs no offset.
struct WeightRange {
  int offset, largest;

  // Then any word can be spilled whole.
  bool allows_long_runs() const { return kLongRun > 1 && largest <= 127; }
};

inline WeightRange weight_range(const Matrix& weight) {
  if (kSignedWeights) return {0, 127};
  if (!has_codebook(weight.format)) return {128, 255};
  const auto [least, most] = std::minmax_element(weight.codebook, weight.codebook + 16);
  if (weight.format == Format::codebook5) return {*most, 2 * *most};
  if (is_trellis(weight.format)) return {-*least, *most + 15 - *least};
  return {-*least, std::max(*most - *least, 1)};
}

INLINE Ints repeat_16_bytes(const uint8_t* bytes) {
  Ints repeated;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) repeated[lane] = load<int32_t>(bytes + lane % 4 * 4);
  return repeated;
}

INLINE Spill halve(int32_t* words, int index) {
  int8_t kept[4], rest[4];
  std::memcpy(rest, words + index, 4);
  for (int i = 0; i < 4; ++i) rest[i] -= kept[i] = rest[i] / 2;
  std::memcpy(words + index, kept, 4);
  return {index, load<int32_t>(rest)};
}

// The next two change the words of one vector, so that no 16-bit sum of their bytes times weights of at most 1 could
// pass `limit`. They append what they take out to `spills`, and return its new end.
INLINE Spill* spill_from_words(int32_t* words, int first, int16_t limit, Spill* spills) {
  const Shorts bytes = load<Shorts>(words + first), pair_sums = (bytes << 8 >> 8) + (bytes >> 8);
  const Ints unsafe = Ints((pair_sums < 0 ? -pair_sums : pair_sums) > limit);
  if (!any(unsafe)) return spills;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (unsafe[lane]) *spills++ = halve(words, first + lane);
  }
  return spills;
}

INLINE Shorts sums_of_runs(Shorts v) {
  v += Shorts(swap_lanes<1>(Ints(v), kEachLane));
  return v + Shorts(swap_lanes<2>(Ints(v), kEachLane));
}

INLINE Spill* spill_from_runs(int32_t* words, int first, int16_t limit, Spill* spills) {
  for (int taken = 0;; ++taken) {
    const Shorts bytes = load<Shorts>(words + first), even = bytes << 8 >> 8, odd = bytes >> 8;
    const Shorts positive = sums_of_runs((even > 0 ? even : 0) + (odd > 0 ? odd : 0));
    const Shorts negative = positive - sums_of_runs(even + odd);
    const Ints unsafe = Ints((positive > negative ? positive : negative) > limit);
    if (!any(unsafe)) return spills;
    for (int lane = taken; lane < kLanes; lane += kLongRun) {
      if (unsafe[lane]) *spills++ = {first + lane, std::exchange(words[first + lane], 0)};
    }
  }
}

inline const Operand* prepare_operands(const Activations& x, const Matrix& weight, Scratch& scratch) {
  static constexpr uint8_t kEvenThenOdd[16] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
  const Ints nibble_order = repeat_16_bytes(kEvenThenOdd);
  const WeightRange range = weight_range(weight);
  const auto limit = int16_t(INT16_MAX / range.largest);
  const int width = round_up(x.columns, kTileColumns), word_count = width / 4;
  const int sum_count = weight.group_scales ? width / kGroupColumns : 1;

  Operand* operands = scratch.take<Operand>(x.rows);
  int32_t* words = scratch.take<int32_t>(size_t(x.rows) * word_count);
  int32_t* sums = scratch.take<int32_t>(size_t(x.rows) * sum_count);
  Spill* spills = scratch.take<Spill>(kDotSaturates ? size_t(x.rows) * word_count : 0);
  for (int row = 0; row < x.rows; ++row, words += word_count, sums += sum_count) {
    const int8_t* values = static_cast<const int8_t*>(x.values) + int64_t{row} * width;
    const Spill* first_spill = spills;
    Ints total = {};
    for (int word = 0; word < word_count; word += kLanes) {
      Ints bytes = load<Ints>(values + 4 * word);
      if (has_codebook(weight.format)) bytes = lookup(bytes, nibble_order);
      store(words + word, bytes);
      total = dot(total, splat(0x01010101), bytes);
      if (range.allows_long_runs()) spills = spill_from_runs(words, word, limit, spills);
      else if (kDotSaturates) spills = spill_from_words(words, word, limit, spills);
    }
    sums[0] = range.offset * sum_lanes(total);
    for (int group = 0; weight.group_scales && group < sum_count; ++group) {
      const int8_t* begin = values + group * kGroupColumns;
      sums[group] = range.offset * std::accumulate(begin, begin + kGroupColumns, 0);
    }
    const float* group_scales = x.group_scales ? x.group_scales + int64_t{row} * sum_count : nullptr;
    operands[row] = {words, {first_spill, spills}, sums, group_scales};
  }
  return operands;
}
