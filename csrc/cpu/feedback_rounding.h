// FeedbackRounding. Rows are independent, so each lane takes one, and a tile of rows stays in the cache throughout.

constexpr int kColumnVectors = kLanes == 16 ? 4 : 2;
constexpr int kRoundedRows = kColumnVectors * kLanes;
constexpr int kRunColumns = 6;  // Their sums fill three quarters of the registers.

// One column of a tile.
struct Column {
  Reals vectors[kColumnVectors];

  float& operator[](int row) { return reinterpret_cast<float*>(vectors)[row]; }
};

// Calls visit(row, column) for a whole tile, in an order that suits both rows and columns as the layout.
template <typename Visit>
INLINE void for_each_weight(int rows, int columns, Visit visit) {
  for (int first = 0; first < columns; first += 16) {
    for (int row = 0; row < rows; ++row) {
      for (int column = first; column < std::min(first + 16, columns); ++column) visit(row, column);
    }
  }
}

inline void transform_columns(Column* columns, int count, int block) {
  for (int stride = 1; stride < block; stride *= 2) {
    for (int j = 0; j < count; ++j) {
      if (j & stride) continue;
      UNROLL for (int v = 0; v < kColumnVectors; ++v) {
        Reals &a = columns[j].vectors[v], &b = columns[j + stride].vectors[v];
        const Reals sum = a + b;
        b = a - b, a = sum;
      }
    }
  }
}

// The nibbles that a trellis adds to the entries of a column.
INLINE Column shift_of(const Column* codes, int column) {
  return column < kTrellisLag ? Column{} : codes[column - kTrellisLag];
}

// The state of rounding a tile with one choice of scales.
struct Attempt {
  Column scales, loss;
  Column *codes, *errors;  // Errors are those of the current group, in the order of rounding.
};

// Rounds the column at `step` of a group. `carried` is what the columns before its run pass on to it.
INLINE void round_column(const FeedbackRounding& op, const Column* columns, int begin, int run, int step,
                         const Column& carried, Attempt& attempt) {
  const float* factors = op.factors[begin + step];
  const int column = op.sequence[begin + step];
  UNROLL for (int v = 0; v < kColumnVectors; ++v) {
    Reals sum = carried.vectors[v];
    for (int i = run; i < step; ++i) sum = fma(splat(factors[i]), attempt.errors[i].vectors[v], sum);
    const Reals scale = attempt.scales.vectors[v], weight = columns[column].vectors[v] / max(scale, splat(kLeastPeak));
    const Reals target = weight + sum / factors[step];
    Reals centroid = splat(op.centroids[0]);
    Ints code{};
    for (int i = 1; i < op.centroid_count; ++i) {
      const Ints above = target > op.boundaries[i - 1];
      centroid = above ? splat(op.centroids[i]) : centroid, code -= above;
    }
    const Reals miss = (target - centroid) * factors[step] * scale;
    attempt.loss.vectors[v] += miss * miss;
    attempt.errors[step].vectors[v] = weight - centroid;
    attempt.codes[column].vectors[v] = to_reals(code);
  }
}

// What the errors of a group's first `known` steps pass on to each step of a run.
INLINE void pass_on(const FeedbackRounding& op, int begin, int size, int run, int known, const Column* errors,
                    Column (&carried)[kRunColumns]) {
  const float* factors[kRunColumns];
  Reals sums[kRunColumns][kColumnVectors] = {};
  UNROLL for (int c = 0; c < kRunColumns; ++c) factors[c] = op.factors[begin + std::min(run + c, size - 1)];
  for (int i = 0; i < known; ++i) {
    UNROLL for (int c = 0; c < kRunColumns; ++c) {
      UNROLL for (int v = 0; v < kColumnVectors; ++v) {
        sums[c][v] = fma(splat(factors[c][i]), errors[i].vectors[v], sums[c][v]);
      }
    }
  }
  UNROLL for (int c = 0; c < kRunColumns; ++c) {
    UNROLL for (int v = 0; v < kColumnVectors; ++v) carried[c].vectors[v] = sums[c][v];
  }
}

inline void round_group(const FeedbackRounding& op, const Column* columns, int begin, Attempt& attempt) {
  const int size = std::min(op.factors.columns, op.weights.columns - begin);
  for (int run = 0; run < size; run += kRunColumns) {
    Column carried[kRunColumns];
    pass_on(op, begin, size, run, run, attempt.errors, carried);
    for (int step = run; step < std::min(run + kRunColumns, size); ++step) {
      round_column(op, columns, begin, run, step, carried[step - run], attempt);
    }
  }
}

// Finds the trellis codes of one group.
class GroupSearch {
 public:
  GroupSearch(const FeedbackRounding& op, const Column* columns, int begin, Attempt& attempt)
      : op_(op),
        columns_(columns),
        begin_(begin),
        size_(std::min(op.factors.columns, op.weights.columns - begin)),
        attempt_(attempt) {
    for (int subset = 0; subset < kTrellisSubsets; ++subset) subsets_.fill(op, subset);
  }

  void operator()() {
    for (int run = 0; run < size_; run += kRunColumns) {
      const int known = std::max(run - kDecisionDelay, 0);
      Column carried[kRunColumns];
      pass_on(op_, begin_, size_, run, known, attempt_.errors, carried);
      for (int step = run; step < std::min(run + kRunColumns, size_); ++step) {
        decide(step - kDecisionDelay);
        extend(step, known, carried[step - run]);
      }
    }
    for (int step = size_ - kDecisionDelay; step < size_; ++step) decide(step);
    for (int v = 0; v < kColumnVectors; ++v) {
      attempt_.loss.vectors[v] += searches_[v].loss() * attempt_.scales.vectors[v] * attempt_.scales.vectors[v];
    }
  }

 private:
  [[gnu::noinline]] void decide(int step) {
#pragma GCC unroll 1
    for (int v = 0; v < kColumnVectors; ++v) {
      const auto [nibble, error] = searches_[v].decide();
      if (step < 0) continue;
      attempt_.codes[op_.sequence[begin_ + step]].vectors[v] = nibble;
      attempt_.errors[step].vectors[v] = error;
    }
  }

  // `carried` is what the first `known` steps pass on to this one.
  [[gnu::noinline]] void extend(int step, int known, const Column& carried) {
    const float* factors = op_.factors[begin_ + step];
    const int column = op_.sequence[begin_ + step];
    const bool starts_chain = column < begin_ + kTrellisLag;
#pragma GCC unroll 1
    for (int v = 0; v < kColumnVectors; ++v) {
      Reals sum = carried.vectors[v];
      for (int i = known; i <= step - kDecisionDelay; ++i) {
        sum = fma(splat(factors[i]), attempt_.errors[i].vectors[v], sum);
      }
      const Reals weight = columns_[column].vectors[v] / max(attempt_.scales.vectors[v], splat(kLeastPeak));
      const Reals shift = starts_chain ? shift_of(attempt_.codes, column).vectors[v] : Reals{};
      searches_[v].extend(subsets_, {weight, sum, factors, step, starts_chain, shift});
    }
  }

  const FeedbackRounding& op_;
  const Column* const columns_;
  const int begin_, size_;
  Attempt& attempt_;
  Subsets subsets_;
  TrellisSearch<Reals, Ints> searches_[kColumnVectors] = {};
};

// Leaves each row's best scale and codes in `best`.
inline void round_columns(const FeedbackRounding& op, const Column* columns, Attempt& best, Attempt& other) {
  const int width = op.weights.columns;
  Column squares{};
  for (int j = 0; j < width; ++j) {
    for (int v = 0; v < kColumnVectors; ++v) squares.vectors[v] += columns[j].vectors[v] * columns[j].vectors[v];
  }
  for (int choice = 0; choice < op.choice_count; ++choice) {
    Attempt& attempt = choice ? other : best;
    attempt.loss = {};
    for (int row = 0; row < kRoundedRows; ++row) {
      attempt.scales[row] = std::bit_cast<float>(uint32_t{to_bf16(std::sqrt(squares[row]) * op.choices[choice])} << 16);
    }
    for (int begin = 0; begin < width; begin += op.factors.columns) {
      if (op.subsets) GroupSearch(op, columns, begin, attempt)();
      else round_group(op, columns, begin, attempt);
    }
    for (int v = 0; choice && v < kColumnVectors; ++v) {
      const Ints better = other.loss.vectors[v] < best.loss.vectors[v];
      const auto keep = [&](Column& kept, const Column& found) {
        kept.vectors[v] = better ? found.vectors[v] : kept.vectors[v];
      };
      keep(best.loss, other.loss), keep(best.scales, other.scales);
      for (int j = 0; j < width; ++j) keep(best.codes[j], other.codes[j]);
    }
  }
}

inline void run(const FeedbackRounding& op, Team& team) {
  const int width = op.weights.columns;
  share(team, ceil_div(op.weights.rows, kRoundedRows), 1, [&](Worker& worker) {
    Column *columns = worker.scratch.take<Column>(width), *errors = worker.scratch.take<Column>(op.factors.columns);
    Attempt best{{}, {}, worker.scratch.take<Column>(width), errors};
    Attempt other{{}, {}, worker.scratch.take<Column>(width), errors};
    for_each_claimed(worker, [&](int tile) {
      const int first = tile * kRoundedRows, rows = std::min(kRoundedRows, op.weights.rows - first);
      if (rows < kRoundedRows) std::fill_n(columns, width, Column{});
      for_each_weight(rows, width,
                      [&](int n, int k) { columns[op.places[k]][n] = op.weights[first + n][k] * op.multiplier[k]; });
      transform_columns(columns, width, op.block);
      round_columns(op, columns, best, other);
      for (int n = 0; n < rows; ++n) op.scales[first + n] = best.scales[n];
      for_each_weight(rows, width, [&](int n, int j) {
        const int code = op.codes[int64_t{first + n} * width + j] = static_cast<uint8_t>(best.codes[j][n]);
        const float shift = op.subsets && j >= kTrellisLag ? best.codes[j - kTrellisLag][n] : 0;
        columns[j][n] = (op.centroids[code] + shift) * best.scales[n];
      });
      transform_columns(columns, width, op.block);
      for_each_weight(rows, width,
                      [&](int n, int k) { op.weights[first + n][k] = columns[op.places[k]][n] * op.inverse[k]; });
    });
  });
}
