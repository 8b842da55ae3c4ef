// Vectors of kLanes 32-bit lanes, in the compiler's own vector types.

using Reals = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using SignedBytes = int8_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

template <typename Vector = Reals>
INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <typename Vector>
INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

template <typename Element>
INLINE void prefetch(const Element* first, int count) {
  for (int i = 0; i < count; i += 64 / sizeof(Element)) __builtin_prefetch(first + i);
}

INLINE Reals splat(float value) { return value - Reals{}; }
INLINE Ints splat(int32_t value) { return value + Ints{}; }
INLINE Reals to_reals(Ints integers) { return __builtin_convertvector(integers, Reals); }
INLINE Reals max(Reals a, Reals b) { return a > b ? a : b; }
INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }

template <int... kLane>
INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

// Lane i of the result is lane kSource[i] of a followed by b.
template <int... kSource, typename Vector>
INLINE Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, Ints{kSource...});
#endif
}

template <int kStride, typename Vector, int... kLane>
INLINE Vector swap_lanes(Vector v, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane ^ kStride)...>(v, v);
}

// Adds neighbouring lanes. Each four lanes of the result hold two sums from those of a, and then two from those of b,
// because x86 shuffles quickly only within such a quad.
template <int... kLane>
INLINE Reals add_neighbours(Reals a, Reals b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane / 4 * 4 + kLane % 4 / 2 * kLanes + kLane % 2 * 2)...>(a, b) +
         shuffle<(kLane / 4 * 4 + kLane % 4 / 2 * kLanes + kLane % 2 * 2 + 1)...>(a, b);
}

// Adds neighbouring quads: those of a, and then those of b.
template <int... kLane>
INLINE Reals add_quads(Reals a, Reals b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane / 4 * 8 + kLane % 4)...>(a, b) + shuffle<(kLane / 4 * 8 + kLane % 4 + 4)...>(a, b);
}

// (a0 a1, b0 b1) becomes (a0 b0, a1 b1), where each is half a vector.
template <int... kLane>
INLINE void unzip_halves(Reals& a, Reals& b, std::integer_sequence<int, kLane...>) {
  constexpr int kHalf = kLanes / 2;
  const Reals lows = shuffle<(kLane + kLane / kHalf * kHalf)...>(a, b);
  b = shuffle<(kLane + kLane / kHalf * kHalf + kHalf)...>(a, b);
  a = lows;
}

// Lane i of the result is the sum of vectors[i]: three operations a vector, instead of eight.
template <int kCount = kLanes>
INLINE Reals sum_each(const Reals* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Reals first = sum_each<kCount / 2>(vectors), second = sum_each<kCount / 2>(vectors + kCount / 2);
    return kCount <= 4 ? add_neighbours(first, second, kEachLane) : add_quads(first, second, kEachLane);
  }
}

template <int kStride = kLanes / 2, typename Vector>
INLINE auto sum_lanes(Vector v) {
  if constexpr (kStride == 0) return v[0];
  else return sum_lanes<kStride / 2>(v + swap_lanes<kStride>(v, kEachLane));
}

template <int kStride = kLanes / 2, typename Vector>
INLINE auto max_lanes(Vector v) {
  if constexpr (kStride == 0) return v[0];
  else return max_lanes<kStride / 2>(max(v, swap_lanes<kStride>(v, kEachLane)));
}
