#include "targets.h"

#ifdef __x86_64__
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
namespace orbitquant::cpu {
namespace {

#include "lanes_avx512.h"

INLINE Shorts multiply_pairs(Ints weights, Ints x) {
  return Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(x)));
}
INLINE Ints add_pairs(Shorts pairs) { return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1))); }

#include "saturating_dot.h"
#include "kernels.h"

}  // namespace

void run_avx512(std::span<const Op> ops, Team& team) { run_all(ops, team); }

}  // namespace orbitquant::cpu
END_TARGET
#endif
