// The search for a row's trellis codes under error feedback. The CPU and CUDA kernels share it.
//
// The columns kTrellisLag apart form a chain, in which each one's nibble shifts the next. A group's chains are searched
// one after another, a column in each step.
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
    Real least = losses_[0], error = errors_[kOldest][0];
    Int nibble = oldest_nibble(0);
    UNROLL for (int path = 1; path < kPaths; ++path) {
      const auto is_better = losses_[path] < least;
      least = is_better ? losses_[path] : least;
      error = is_better ? errors_[kOldest][path] : error;
      nibble = is_better ? oldest_nibble(path) : nibble;
    }
    UNROLL for (int path = 0; path < kPaths; ++path) {
      // A path that contradicts the decision is given up.
      losses_[path] = oldest_nibble(path) == nibble ? losses_[path] : repeat(INFINITY);
      older_nibbles_[path] = older_nibbles_[path] << 4 | (nibbles_[path] >> 28 & 15);
      nibbles_[path] <<= 4;
      UNROLL for (int age = kOldest; age > 0; --age) errors_[age][path] = errors_[age - 1][path];
    }
    return {to_reals(nibble), error};
  }

  // Replaces the paths by the best continuation into each subset.
  INLINE void extend(const Subsets& subsets, const Step& step) {
    const float pivot = step.factors[step.number];
    Real shifted[kPaths], targets[kPaths];
    UNROLL for (int path = 0; path < kPaths; ++path) {
      Real sum = step.carried;
      UNROLL for (int age = 1; age < kDecisionDelay; ++age) {
        sum = fma(repeat(step.factors[age <= step.number ? step.number - age : 0]), errors_[age][path], sum);
      }
      const Int previous_nibble = nibbles_[path] >> 4 & 15;  // decide() has cleared the lowest for this step.
      shifted[path] = step.weight - (step.starts_chain ? step.shift : to_reals(previous_nibble));
      targets[path] = shifted[path] + sum * (1 / pivot);
    }

    Continuation best[kPaths];
    UNROLL for (int subset = 0; subset < kTrellisSubsets; ++subset) {
      UNROLL for (int path = 0; path < kPaths; ++path) {
        Real entry = repeat(subsets.entries[subset][0]);
        Int nibble = subsets.nibbles[subset][0] + Int{};
        UNROLL for (int i = 1; i < kSubsetSize; ++i) {
          const auto is_above = targets[path] > subsets.boundaries[subset][i - 1];
          entry = is_above ? repeat(subsets.entries[subset][i]) : entry;
          nibble = is_above ? subsets.nibbles[subset][i] + Int{} : nibble;
        }
        const Real miss = (targets[path] - entry) * pivot;
        const Continuation found{fma(miss, miss, losses_[path]), shifted[path] - entry, nibble, path + Int{}};
        if (path == 0) best[subset] = found;
        else best[subset].keep_better(found);
      }
    }

    inherit(best, nibbles_);
    inherit(best, older_nibbles_);
    UNROLL for (int age = 1; age < kDecisionDelay; ++age) inherit(best, errors_[age]);
    UNROLL for (int path = 0; path < kPaths; ++path) {
      losses_[path] = best[path].loss;
      nibbles_[path] |= best[path].nibble;
      errors_[0][path] = best[path].error;
    }
  }

  // Of the best path, in units of the row's scale.
  INLINE Real loss() const {
    Real least = losses_[0];
    UNROLL for (int path = 1; path < kPaths; ++path) least = losses_[path] < least ? losses_[path] : least;
    return least;
  }

 private:
  static constexpr int kPaths = kTrellisSubsets;
  static constexpr int kOldest = kDecisionDelay - 1;

  // One more step for the path `parent`.
  struct Continuation {
    Real loss, error;
    Int nibble, parent;

    INLINE void keep_better(const Continuation& other) {
      const auto is_better = other.loss < loss;
      loss = is_better ? other.loss : loss;
      error = is_better ? other.error : error;
      nibble = is_better ? other.nibble : nibble;
      parent = is_better ? other.parent : parent;
    }
  };

  INLINE static Real repeat(float value) { return value - Real{}; }
  INLINE Int oldest_nibble(int path) const { return older_nibbles_[path] >> 28 & 15; }

  // Gives each path its parent's value. One value at a time takes far fewer registers than whole paths would.
  template <typename Value>
  INLINE static void inherit(const Continuation (&best)[kPaths], Value (&values)[kPaths]) {
    Value of_parents[kPaths];
    UNROLL for (int path = 0; path < kPaths; ++path) of_parents[path] = values[path];
    UNROLL for (int path = 0; path < kPaths; ++path) {
      Value value = of_parents[0];
      UNROLL for (int parent = 1; parent < kPaths; ++parent) {
        value = best[path].parent == parent ? of_parents[parent] : value;
      }
      values[path] = value;
    }
  }

  // A search starts with all of these zero.
  Real losses_[kPaths];
  Int nibbles_[kPaths], older_nibbles_[kPaths];  // Eight in each, of which the latest is the lowest.
  Real errors_[kDecisionDelay][kPaths];          // The latest come first.
};
