// Candidates: every block scores the tiles of its slice, and the last to finish marks the best.
#include "common/tiles.cuh"
#include "sampler/select.cuh"

namespace orbitquant::gpu {

constexpr int kCandidatesPerKeptToken = 4;

struct CandidatesShared {
  BlockReducer reducer;
  union {
    int occurrences[kSliceIds];
    Selector selector;
  };
};

// What every coarse logit of this row lacks.
__device__ inline float mean_logit(const Candidates& op, int row, BlockReducer& reducer) {
  const int8_t* values = static_cast<const int8_t*>(op.x.values) + row * padded_columns(op.x.columns);
  float sum = 0;
#pragma unroll 4
  for (int k = thread_index(); k < op.x.columns; k += kSliceThreads) sum = fmaf(values[k], op.mean_row[k], sum);
  return reducer.reduce(sum, Add{}) * op.x.scales[row];
}

__device__ inline bool leads_a_pair(const Sampler& sampler) {
  return sampler.status == Status::running && sampler.guided;
}

__global__ void __launch_bounds__(kSliceThreads, 2) candidates(const __grid_constant__ Candidates op, Scratch scratch) {
  release_next_kernel();
  wait_for_previous_kernel();
  auto& block = shared<CandidatesShared>();
  const int row = blockIdx.y, tiles = ceil_div(op.scoring.logits.columns, kTileRows);
  const Sampler sampler = op.scoring.samplers[row];
  const bool running = sampler.status == Status::running;
  const auto mark = [&](int tile, bool wanted) {
    op.wanted_tiles[row * tiles + tile] = wanted;
    if (leads_a_pair(sampler)) op.wanted_tiles[(row + 1) * tiles + tile] = wanted;
  };

  const bool keeps_few = sampler.top_k > 0 && sampler.top_k <= op.count / kCandidatesPerKeptToken;
  if (!running || !(keeps_few || sampler.temperature == 0)) {
    const int tile = blockIdx.x * kSliceThreads + thread_index();
    if (tile < tiles && !(row > 0 && leads_a_pair(op.scoring.samplers[row - 1]))) mark(tile, running);
    return;
  }

  const float own_mean = mean_logit(op, row, block.reducer);
  const float partner_mean = sampler.guided ? mean_logit(op, row + 1, block.reducer) : 0;
  const auto logit = [&](int from_row, int column) {
    return soft_cap(op.scoring.logits[from_row][column] + (from_row == row ? own_mean : partner_mean), op.softcap);
  };
  const SliceScorer scorer(op.scoring, sampler, block.occurrences);
  uint32_t keys[kIdsPerThread];
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) keys[i] = key_of(scorer.score(own_column(i), logit));
  uint32_t* tile_keys = static_cast<uint32_t*>(scratch.work) + row * tiles;
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) {
    const uint32_t best = reduce_lanes(keys[i], Max{}, kTileRows);
    const int tile = own_column(i) / kTileRows;
    if (lane_index() % kTileRows == 0 && tile < tiles) tile_keys[tile] = best;
  }
  if (!block.reducer.is_last_to_arrive(static_cast<uint32_t*>(scratch.zeroed) + row, gridDim.x)) return;

  // Calls visit(tile, key), with several keys on their way at a time.
  const auto for_each_tile = [&](auto visit) {
    constexpr int kDepth = 8;
    for (int first = thread_index(); first < tiles; first += kDepth * kSliceThreads) {
      uint32_t loaded[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) loaded[i] = tile_keys[min(first + i * kSliceThreads, tiles - 1)];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (first + i * kSliceThreads < tiles) visit(first + i * kSliceThreads, loaded[i]);
      }
    }
  };
  const auto for_each_key = [&](auto visit) { for_each_tile([&](int, uint32_t key) { visit(key, 0); }); };
  const Cut cut = block.selector.find_cut(for_each_key, {}, {uint32_t(op.count), 0});
  for_each_tile([&](int tile, uint32_t key) { mark(tile, key >= cut.least_key && key > kKeyOfMinusInfinity); });
}

void plan_candidates(Plan& plan, const Candidates& op) {
  if (op.count < 1) throw std::invalid_argument("at least one candidate tile must be asked for");
  const Floats& logits = op.scoring.logits;
  plan.reserve_zeroed(sizeof(uint32_t) * logits.rows);
  plan.reserve_work(sizeof(uint32_t) * logits.rows * ceil_div(logits.columns, kTileRows));
  add_launch(plan, "candidates", candidates, {slice_grid(op.scoring), kSliceThreads, sizeof(CandidatesShared)}, op);
}

}  // namespace orbitquant::gpu
