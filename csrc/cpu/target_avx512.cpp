#include "targets.h"

#ifdef __x86_64__
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
namespace orbitquant::cpu {
namespace {

#include "lanes_avx512.h"

constexpr bool kDotSaturates = true;
INLINE Ints dot(Ints sums, Ints weights, Ints x) {
  return sums + Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(weights), __m512i(x)), _mm512_set1_epi16(1)));
}

#include "kernels.h"

}  // namespace

void run_avx512(std::span<const Op> ops, Team& team) { run_all(ops, team); }

}  // namespace orbitquant::cpu
END_TARGET
#endif
