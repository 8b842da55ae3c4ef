// The search for a row's trellis codes under error feedback. The CPU and CUDA kernels share it.
//
// It is Viterbi's algorithm over four paths. The nibbles are dealt into four subsets by the order of their entries, and
// each path ends in its own subset. A path carries the errors of its latest steps, so that each one's target includes
// what its own errors pass on. A step is decided kDecisionDelay steps later, by the path that is then the best.
//
// The including file supplies INLINE, UNROLL, fma() and to_reals(). Real and Int are float and int32_t for one row, or
// vectors of them for several.

constexpr int kDecisionDelay = 16;  // So many nibbles fill two Ints. With 8, the squared error is 4% larger.

// FeedbackRounding's subsets, each in ascending order of its entries.
struct Subsets {
  int32_t nibbles[kTrellisSubsets][kSubsetSize];
  float entries[kTrellisSubsets][kSubsetSize];
  float boundaries[kTrellisSubsets][kSubsetSize - 1];

  INLINE void fill(const FeedbackRounding& op, int subset) {
    for (int i = 0; i < kSubsetSize; ++i) {
      nibbles[subset][i] = op.subsets[subset * kSubsetSize + i];
      entries[subset][i] = op.centroids[nibbles[subset][i]];
      if (i > 0) boundaries[subset][i - 1] = (entries[subset][i - 1] + entries[subset][i]) / 2;
    }
  }
};

// Call decide() and extend() in turn for each step of a group, and then decide() kDecisionDelay more times.
template <typename Real, typename Int>
class TrellisSearch {
 public:
  struct Decision {
    Real nibble, error;
  };

  struct Step {
    Real weight;           // In units of the row's scale.
    Real carried;          // The decided steps' errors times their factors.
    const float* factors;  // This step's row of the group's factor.
    int number;            // Within the group.
    bool starts_chain;     // Then the nibble that shifts this weight is not the previous step's, but `shift`.
    Real shift;
  };

  // Decides the step that lies kDecisionDelay before the next, and makes room for that next one. The first calls
  // decide steps that do not exist, whose errors are 0.
  INLINE Decision decide() {
    Real least = paths_[0].loss, error = paths_[0].errors[kOldest];
    Int nibble = oldest_nibble(paths_[0]);
    UNROLL for (int p = 1; p < kTrellisSubsets; ++p) {
      const auto is_better = paths_[p].loss < least;
      least = is_better ? paths_[p].loss : least;
      error = is_better ? paths_[p].errors[kOldest] : error;
      nibble = is_better ? oldest_nibble(paths_[p]) : nibble;
    }
    UNROLL for (int p = 0; p < kTrellisSubsets; ++p) {
      Path& path = paths_[p];
      path.loss = oldest_nibble(path) == nibble ? path.loss : repeat(INFINITY);
      path.older_nibbles = path.older_nibbles << 4 | (path.nibbles >> 28 & 15);
      path.nibbles <<= 4;
      UNROLL for (int age = kOldest; age > 0; --age) path.errors[age] = path.errors[age - 1];
    }
    return {to_reals(nibble), error};
  }

  // Replaces the paths by the best continuation into each subset.
  INLINE void extend(const Subsets& subsets, const Step& step) {
    const float pivot = step.factors[step.number];
    Real shifted[kTrellisSubsets], targets[kTrellisSubsets];
    UNROLL for (int p = 0; p < kTrellisSubsets; ++p) {
      Real sum = step.carried;
      UNROLL for (int age = 1; age < kDecisionDelay; ++age) {
        sum = fma(repeat(step.factors[age <= step.number ? step.number - age : 0]), paths_[p].errors[age], sum);
      }
      shifted[p] = step.weight - (step.starts_chain ? step.shift : to_reals(paths_[p].nibbles >> 4 & 15));
      targets[p] = shifted[p] + sum * (1 / pivot);
    }

    Path best[kTrellisSubsets];
    UNROLL for (int subset = 0; subset < kTrellisSubsets; ++subset) {
      UNROLL for (int p = 0; p < kTrellisSubsets; ++p) {
        Real entry = repeat(subsets.entries[subset][0]);
        Int nibble = subsets.nibbles[subset][0] + Int{};
        UNROLL for (int i = 1; i < kSubsetSize; ++i) {
          const auto is_above = targets[p] > subsets.boundaries[subset][i - 1];
          entry = is_above ? repeat(subsets.entries[subset][i]) : entry;
          nibble = is_above ? subsets.nibbles[subset][i] + Int{} : nibble;
        }
        const Real miss = (targets[p] - entry) * pivot;
        Path continued = paths_[p];
        continued.loss = fma(miss, miss, continued.loss);
        continued.nibbles |= nibble;
        continued.errors[0] = shifted[p] - entry;
        if (p == 0) best[subset] = continued;
        else keep_better(best[subset], continued);
      }
    }
    UNROLL for (int p = 0; p < kTrellisSubsets; ++p) paths_[p] = best[p];
  }

  // Of the best path, in units of the row's scale.
  INLINE Real loss() const {
    Real least = paths_[0].loss;
    UNROLL for (int p = 1; p < kTrellisSubsets; ++p) least = paths_[p].loss < least ? paths_[p].loss : least;
    return least;
  }

 private:
  static constexpr int kOldest = kDecisionDelay - 1;

  struct Path {
    Real loss;
    Int nibbles, older_nibbles;   // Eight in each, of which the latest is the lowest.
    Real errors[kDecisionDelay];  // The latest comes first.
  };

  INLINE static Real repeat(float value) { return value - Real{}; }
  INLINE static Int oldest_nibble(const Path& path) { return path.older_nibbles >> 28 & 15; }

  INLINE static void keep_better(Path& kept, const Path& other) {
    const auto is_better = other.loss < kept.loss;
    kept.loss = is_better ? other.loss : kept.loss;
    kept.nibbles = is_better ? other.nibbles : kept.nibbles;
    kept.older_nibbles = is_better ? other.older_nibbles : kept.older_nibbles;
    UNROLL for (int age = 0; age < kDecisionDelay; ++age) {
      kept.errors[age] = is_better ? other.errors[age] : kept.errors[age];
    }
  }

  Path paths_[kTrellisSubsets];  // A search starts with all of them zero.
};
