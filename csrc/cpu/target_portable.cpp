// Any 64-bit little-endian CPU. These loops also define the operations that the other targets provide.
#include "targets.h"

namespace orbitquant::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr bool kSignedWeights = false;  // Whether dot() takes its weight bytes as signed.
#include "vectors.h"

// a * b + c, with one rounding or two.
INLINE Reals fma(Reals a, Reals b, Reals c) { return a * b + c; }

// Each byte of `indices`, 0 to 15, picks one of the 16 bytes of `table` that lie alongside it.
INLINE Ints lookup(Ints table, Ints indices) {
  Bytes picked;
  for (int i = 0; i < 16; ++i) picked[i] = Bytes(table)[Bytes(indices)[i] & 15];
  return Ints(picked);
}

INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

template <typename Narrow>
INLINE Ints widen(const Narrow* source) {
  return Ints{source[0], source[1], source[2], source[3]};
}

// Adds to each lane the product of its four weight bytes and its four signed x bytes. Where
// kDotSaturates, the sum over each pair of bytes must fit 16 bits.
constexpr bool kDotSaturates = false;
INLINE Ints dot(Ints sums, Ints weights, Ints x) {
  const Shorts even = (Shorts(weights) & 0xFF) * (Shorts(x) << 8 >> 8);
  const Shorts odd = (Shorts(weights) >> 8 & 0xFF) * (Shorts(x) >> 8);
  return sums + (Ints(even) << 16 >> 16) + (Ints(even) >> 16) + (Ints(odd) << 16 >> 16) + (Ints(odd) >> 16);
}

#include "kernels.h"

}  // namespace

void run_portable(std::span<const Op> ops, Team& team) { run_all(ops, team); }

}  // namespace orbitquant::cpu
