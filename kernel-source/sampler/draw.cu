// Draw, in three launches that each spread a row over many blocks:
//
//   score_tokens  keeps each token's key, and finds the best
//   count_tokens  builds a coarse histogram of the distance from the best, if a filter needs one
//   draw_token    races the tokens that are sure to stay, and lists those in doubt; the last block
//                 finds the exact cuts in that list, and finishes the race
#include "sampler/philox.cuh"
#include "sampler/select.cuh"

namespace orbitquant::gpu {

// A key and a column in one word, so that the maximum is the best key at its lowest column.
using Entry = unsigned long long;

__device__ inline Entry entry_of(uint32_t key, int column) { return Entry{key} << 32 | ~uint32_t(column); }
__device__ inline uint32_t key_in(Entry entry) { return entry >> 32; }
__device__ inline int column_in(Entry entry) { return ~uint32_t(entry); }

// What a row's blocks add up between them. All zero before and after the op.
struct Tally {
  Entry best, winner;
  unsigned long long mass;
  uint32_t doubtful, arrivals;
  Histogram coarse;
};

struct RowScratch {
  Tally& tally;
  Entry* doubtful;
  uint32_t* keys;

  __device__ RowScratch(const Draw& op, Context context) : tally(static_cast<Tally*>(context.zeroed)[blockIdx.y]) {
    const int64_t columns = op.scoring.logits.columns;
    Entry* lists = static_cast<Entry*>(context.work);
    doubtful = lists + blockIdx.y * columns;
    keys = reinterpret_cast<uint32_t*>(lists + gridDim.y * columns) + blockIdx.y * columns;
  }
};

// A row's filters and its race, given its best score.
class Race {
 public:
  __device__ Race(const Draw& op, const Sampler& sampler, Entry best)
      : op_(op), sampler_(sampler), best_key_(key_in(best)) {}

  __device__ bool is_finite() const { return best_key_ > kKeyOfMinusInfinity && best_key_ < kKeyOfInfinity; }
  __device__ bool is_random() const { return is_finite() && sampler_.temperature > 0; }
  __device__ bool has_top_k() const { return sampler_.top_k > 0 && sampler_.top_k < op_.scoring.logits.columns; }
  __device__ bool has_top_p() const { return sampler_.top_p < 1; }

  __device__ Amount top_k_limit() const { return {uint32_t(sampler_.top_k), 0}; }
  __device__ Amount top_p_limit(uint64_t total) const {
    return {uint32_t(max(sampler_.least_kept, 0)), uint64_t(double(total) * sampler_.top_p) + 1};
  }

  // The best token weighs 2^40, so rounding loses under a millionth of that over a whole vocabulary.
  __device__ uint64_t mass(uint32_t key) const { return has_top_p() ? uint64_t(expf(tempered(key)) * 0x1p40f) : 0; }

  // The leading bits of 1 - t, which make 256 buckets an octave. Past the last, t <= -255: such a
  // token has no mass and cannot win, since ln e spans less than that for any positive float e.
  __device__ int bucket(uint32_t key) const {
    return min((__float_as_uint(1 - tempered(key)) - __float_as_uint(1)) >> 15, uint32_t{kBuckets});
  }

  // The token's entry in the race, or nothing if min-p drops it.
  __device__ Entry run(uint32_t key, int column) const {
    const float t = tempered(key);
    if (t < logf(sampler_.min_p)) return 0;
    const int id = op_.scoring.first_id + column;
    return entry_of(key_of(t - logf(op_.noise ? op_.noise[id] : exponential(sampler_, id))), column);
  }

 private:
  __device__ float tempered(uint32_t key) const {
    if (key <= kKeyOfMinusInfinity) return -INFINITY;  // Even at an infinite temperature.
    return (score_of(key) - score_of(best_key_)) / sampler_.temperature;
  }

  const Draw& op_;
  const Sampler& sampler_;
  uint32_t best_key_;
};

struct ScoreShared {
  BlockReducer reducer;
  SliceAdjustments adjustments;
};

struct DrawShared {
  BlockReducer reducer;
  Selector selector;
};

__global__ void __launch_bounds__(kSliceThreads, 2) score_tokens(const __grid_constant__ Draw op, Context context) {
  const KernelScope scope(context);
  const RowSampler sampler = wait_for_sampler(op.scoring);
  if (sampler.status != Status::running) return;
  auto& block = shared<ScoreShared>();
  const RowScratch row(op, context);
  const int columns = op.scoring.logits.columns, first_tile = blockIdx.y * ceil_div(columns, kTileRows);

  int wanted[kIdsPerThread];
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) {
    wanted[i] = op.wanted_tiles ? op.wanted_tiles[first_tile + min(own_column(i), columns - 1) / kTileRows] : 1;
  }
  const SliceLogits logits(op.scoring, sampler);
  const SliceScorer scorer(op.scoring, sampler, block.adjustments);
  Entry best = 0;
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) {
    const int column = own_column(i);
    if (column >= columns) break;
    const uint32_t key = key_of(wanted[i] ? scorer.score(column, logits.at[i]) : -INFINITY);
    row.keys[column] = key;
    best = Max{}(best, entry_of(key, column));
  }
  best = block.reducer.reduce(best, Max{});
  if (thread_index() == 0) atomicMax(&row.tally.best, best);
}

// Calls visit(key, column, bucket) for each of this thread's tokens that could win.
template <typename Visit>
__device__ void for_each_contender(const Draw& op, const RowScratch& row, const Race& race, Visit visit) {
  const int end = min(own_column(kIdsPerThread), op.scoring.logits.columns);
  const auto load = [&](int column) { return row.keys[column]; };
  for_each_loaded<kIdsPerThread>(own_column(0), kSliceThreads, end, load, [&](int column, uint32_t key) {
    if (const int bucket = race.bucket(key); bucket < kBuckets) visit(key, column, bucket);
  });
}

__global__ void __launch_bounds__(kSliceThreads, 2) count_tokens(const __grid_constant__ Draw op, Context context) {
  const KernelScope scope(context);
  auto& block = shared<DrawShared>();
  Histogram& local = block.selector.histogram;
  local.clear();
  __syncthreads();
  const RowSampler sampler = wait_for_sampler(op.scoring);
  const RowScratch row(op, context);
  const Race race(op, sampler, row.tally.best);
  if (sampler.status != Status::running || !race.is_random() || !(race.has_top_k() || race.has_top_p())) return;

  uint64_t total = 0;
  for_each_contender(op, row, race, [&](uint32_t key, int, int bucket) {
    const uint64_t mass = race.has_top_k() ? 0 : race.mass(key);  // After top-k, only its survivors are weighed.
    local.add(bucket, {1, mass});
    total += mass;
  });
  total = block.reducer.reduce(total, Add{});
  if (thread_index() == 0) atomicAdd(&row.tally.mass, total);
  for (int bucket = thread_index(); bucket < kBuckets; bucket += kSliceThreads) {
    if (local.counts[bucket]) row.tally.coarse.add(bucket, local[bucket]);
  }
}

// The best of the listed tokens that the filters keep. `above` is what ranks before the list.
__device__ inline Entry settle_doubts(DrawShared& block, const RowScratch& row, const Race& race, Amount above) {
  const int count = row.tally.doubtful;
  Cut cut{0, {0, row.tally.mass}};
  const auto for_each_survivor = [&](auto visit) {
    for (int i = thread_index(); i < count; i += kSliceThreads) {
      if (const uint32_t key = key_in(row.doubtful[i]); key >= cut.least_key) visit(key, race.mass(key));
    }
  };
  if (race.has_top_k()) cut = block.selector.find_cut(for_each_survivor, above, race.top_k_limit());
  if (race.has_top_p()) {
    const Cut nucleus = block.selector.find_cut(for_each_survivor, above, race.top_p_limit(cut.kept.mass));
    cut.least_key = max(cut.least_key, nucleus.least_key);
  }
  Entry winner = 0;
  for (int i = thread_index(); i < count; i += kSliceThreads) {
    const Entry token = row.doubtful[i];
    if (key_in(token) >= cut.least_key) winner = Max{}(winner, race.run(key_in(token), column_in(token)));
  }
  return block.reducer.reduce(winner, Max{});
}

__global__ void __launch_bounds__(kSliceThreads, 2) draw_token(const __grid_constant__ Draw op, Context context) {
  const KernelScope scope(context);
  const RowSampler sampler = wait_for_sampler(op.scoring);
  if (sampler.status != Status::running) return;
  auto& block = shared<DrawShared>();
  const RowScratch row(op, context);
  Tally& tally = row.tally;
  Entry winner = tally.best;
  const Race race(op, sampler, winner);

  Crossing edge{kBuckets, {}, {}};
  if (race.is_random()) {
    if (race.has_top_k() || race.has_top_p()) {
      const Amount limit = race.has_top_k() ? race.top_k_limit() : race.top_p_limit(tally.mass);
      edge = block.selector.find_crossing(tally.coarse, {}, limit);
    }
    // Top-p after top-k may cut anywhere among top-k's survivors, so then all of them are in doubt.
    const bool both = race.has_top_k() && race.has_top_p();
    if (both) edge.before = {};
    Entry sure = 0;
    for_each_contender(op, row, race, [&](uint32_t key, int column, int bucket) {
      if (bucket < edge.bucket && !both) sure = Max{}(sure, race.run(key, column));
      else if (bucket <= edge.bucket) row.doubtful[atomicAdd(&tally.doubtful, 1u)] = entry_of(key, column);
    });
    sure = block.reducer.reduce(sure, Max{});
    if (thread_index() == 0) atomicMax(&tally.winner, sure);
  }
  if (!block.reducer.is_last_to_arrive(&tally.arrivals, gridDim.x)) return;

  if (race.is_random()) {
    winner = tally.winner;
    if (tally.doubtful) winner = Max{}(winner, settle_doubts(block, row, race, edge.before));
    tally.coarse.clear();
  }
  __syncthreads();
  if (thread_index() == 0) {
    tally.best = tally.winner = tally.mass = tally.doubtful = 0;
    op.tokens[blockIdx.y] = race.is_finite() ? op.scoring.first_id + (winner ? column_in(winner) : 0) : -1;
  }
}

void plan_draw(Plan& plan, const Draw& op) {
  const Floats& logits = op.scoring.logits;
  plan.reserve_zeroed(logits.rows * sizeof(Tally));
  plan.reserve_work((sizeof(Entry) + sizeof(uint32_t)) * logits.rows * logits.columns);
  const dim3 grid = slice_grid(op.scoring);
  add_launch(plan, "score_tokens", score_tokens, {grid, kSliceThreads, sizeof(ScoreShared)}, op);
  add_launch(plan, "count_tokens", count_tokens, {grid, kSliceThreads, sizeof(DrawShared)}, op);
  add_launch(plan, "draw_token", draw_token, {grid, kSliceThreads, sizeof(DrawShared)}, op);
}

}  // namespace orbitquant::gpu
