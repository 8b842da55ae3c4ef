#include "targets.h"

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
namespace orbitquant::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#include "vectors.h"

INLINE Reals fma(Reals a, Reals b, Reals c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints lookup(Ints table, Ints indices) { return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(indices))); }
INLINE bool any(Ints mask) { return !_mm256_testz_si256(__m256i(mask), __m256i(mask)); }
INLINE Ints widen(const int8_t* source) { return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)source))); }
INLINE Ints widen(const uint16_t* source) { return Ints(_mm256_cvtepu16_epi32(load<__m128i>(source))); }

constexpr bool kDotSaturates = true;
INLINE Ints dot(Ints sums, Ints weights, Ints x) {
  return sums + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)), _mm256_set1_epi16(1)));
}

#include "kernels.h"

}  // namespace

void run_avx2(std::span<const Op> ops, Worker& worker) { run_all(ops, worker); }

}  // namespace orbitquant::cpu
END_TARGET
#endif
