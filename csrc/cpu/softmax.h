// Attention's softmax for a block of four queries, tile by tile. `Attention` in ops.h states the arithmetic.
//
// A tile's scores lie along the vectors. What there is one of for each query lies in lane q of every quad.

constexpr int kBlockQueries = 4;
constexpr int kTileVectors = kTilePositions / kLanes;

// A number for each position of a tile, for each query of a block.
struct alignas(64) TileTable {
  float of[kBlockQueries][kTilePositions];
};

INLINE Reals exp2(Reals x) {
  const Reals floored = max(splat(-127.0f), x);
  const Reals rounded = floored + kExponentRounder;
  const Reals fraction = floored - (rounded - kExponentRounder);
  Reals series = splat(Exp2Terms::k4);
  UNROLL for (const float term : {Exp2Terms::k3, Exp2Terms::k2, Exp2Terms::k1, Exp2Terms::k0}) {
    series = fma(series, fraction, splat(term));
  }
  return series * Reals(Words(rounded) << 23);
}

// The bits of exp2(), for whole numbers.
INLINE Reals power_of_two(Reals x) { return Reals(Words(max(splat(-127.0f), x) + kExponentRounder) << 23); }

// The factors by which earlier sums and new ones are added.
struct Rescaling {
  Reals earlier, own;
};

// The sum of exp2(score) over some positions is mass * 2^exponent.
struct Denominator {
  Reals exponent, mass;

  INLINE static Denominator empty() { return {splat(kLowestExponent), Reals{}}; }

  INLINE Rescaling add(const Denominator& other) {
    const Reals raised = max(exponent, other.exponent);
    const Rescaling rescaling{power_of_two(exponent - raised), power_of_two(other.exponent - raised)};
    exponent = raised;
    mass = fma(other.mass, rescaling.own, mass * rescaling.earlier);
    return rescaling;
  }

  // What the sums of values are multiplied by, if a sink with this score takes its share.
  INLINE Reals factor_beside(Reals sinks) const {
    const Reals scores = sinks * kLog2E, own_exponent = max(ceil(scores), splat(kLowestExponent));
    Denominator total = *this;
    const Rescaling rescaling = total.add({own_exponent, exp2(scores - own_exponent)});
    return rescaling.earlier / total.mass;
  }
};

// A block's totals over some positions.
struct Totals {
  Denominator denominator;
  float* sums;  // [kBlockQueries][head size]

  INLINE void clear(int size) {
    denominator = Denominator::empty();
    std::fill_n(sums, kBlockQueries * size, 0.0f);
  }

  INLINE void add(const Totals& other, int size) {
    const Rescaling rescaling = denominator.add(other.denominator);
    for (int q = 0; q < kBlockQueries; ++q) {
      const Reals earlier = splat(rescaling.earlier[q]), own = splat(rescaling.own[q]);
      for (int j = q * size; j < (q + 1) * size; j += kLanes) {
        store(sums + j, fma(load(other.sums + j), own, load(sums + j) * earlier));
      }
    }
  }
};

template <int kQueries>
INLINE Reals find_exponents(const TileTable& scores) {
  Reals bests[kBlockQueries] = {};
  UNROLL for (int q = 0; q < kQueries; ++q) {
    bests[q] = load(scores.of[q]);
    UNROLL for (int v = 1; v < kTileVectors; ++v) bests[q] = max(bests[q], load(scores.of[q] + v * kLanes));
  }
  const Reals best = reduce_each(bests, Max{});
  return max(ceil(best), splat(kLowestExponent));
}

// Adds up each query's 16 strands, neighbours first.
template <int kCount = kStrandVectors>
INLINE Reals add_strands(const Reals (*strands)[kBlockQueries]) {
  if constexpr (kCount == 1) return reduce_each(strands[0], Add{});
  else return add_strands<kCount / 2>(strands) + add_strands<kCount / 2>(strands + kCount / 2);
}

// Replaces each score by weigh(query, position, exp2(score - exponent)), and returns the tile's denominator.
template <int kQueries, typename Weigh>
INLINE Denominator exponentiate(TileTable& scores, Weigh weigh) {
  const Reals exponents = find_exponents<kQueries>(scores);
  Reals masses[kStrandVectors][kBlockQueries] = {};
  for (int q = 0; q < kQueries; ++q) {
    const Reals exponent = splat(exponents[q]);
    UNROLL for (int v = 0; v < kStrandVectors; ++v) {
      Reals chances[4];
      UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        const int position = quarter * kQuarterPositions + v * kLanes;
        chances[quarter] = exp2(load(scores.of[q] + position) - exponent);
        store(scores.of[q] + position, weigh(q, position, chances[quarter]));
      }
      masses[v][q] = (chances[0] + chances[2]) + (chances[1] + chances[3]);
    }
  }
  return {exponents, add_strands(masses)};
}
