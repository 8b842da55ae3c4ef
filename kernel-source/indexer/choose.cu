// ChooseBlocks in one launch. The grid is (row, part), and each warp scores a page of block keys at a time, on tensor
// cores. The last of a row's parts to finish finds the cut among the scores, as the sampler does for top-k.
//
// Here a block is always one of positions. CUDA's block of threads is called a part.
#include "indexer/slices.cuh"
#include "int8-kv/append.cuh"
#include "sampler/select.cuh"

namespace orbitquant::gpu {

constexpr int kChooseThreads = kSliceThreads;  // The sampler's Selector needs just so many.
constexpr int kChooseWarps = kChooseThreads / kWarp;
constexpr int kKeyLoads = 8;  // Of 16 bytes, that a lane has in flight.
static_assert(kChooseWarps == kMaxIndexHeads && 16 * kKeyLoads == HeadLevels::kRunElements);

struct alignas(16) ChooseShared {
  uint32_t query_words[kMaxIndexHeads][kMaxHeadSize / 4 + 4];  // Padded, so that a warp's loads meet no bank twice.
  Selector selector;
  BlockReducer reducer;
};

// Of the scratch memory, which has each score as key_of() gives it.
ORBITQUANT_SHARED int scores_per_row(const ChooseBlocks& op) {
  return round_up(op.reach / kBlockPositions, kPageBlocks);
}

// A warp for each head. Those past the last get zeros, which add nothing. Returns the scale, and ends with a barrier.
__device__ inline float quantize_queries(const ChooseBlocks& op, int row) {
  ChooseShared& memory = shared<ChooseShared>();
  const int size = op.cache.head_size;
  const bool exists = warp_index() < op.heads();
  const float* raw = op.queries[row] + (exists ? warp_index() : 0) * size;
  HeadLevels levels(HeadVector(raw, size, op.norm, op.eps, rope_row(op.rope, op.rows[row]), op.rope.pairs), size);
  levels.rotate(op.cache.rotation_block());
  const AbsmaxGrid grid(memory.reducer.reduce(levels.lane_peak(), Max{}));
  levels.quantize(grid, [&](int word, uint32_t four) { memory.query_words[warp_index()][word] = exists ? four : 0; });
  __syncthreads();
  return grid.scale();
}

// The block of a page for which sum_over_heads() gives this lane the result.
__device__ inline int own_block() { return lane_index() % 4 * 8 + lane_index() / 4; }

// The heads are the rows of the products. Lane 4 * g + t brings every fourth word of the blocks 4 * g to 4 * g + 3, one
// block to each product, and gets the sums of the heads g and g + 8 for the blocks 8 * t to 8 * t + 7.
__device__ inline int32_t sum_over_heads(const IndexCache& cache, int64_t page_index) {
  const int words = cache.head_size / 4, g = lane_index() / 4, t = lane_index() % 4;
  const uint4* chunks = reinterpret_cast<const uint4*>(cache.key_word(page_index, 0)) + g;
  const uint32_t* upper = shared<ChooseShared>().query_words[g] + t;
  const uint32_t* lower = shared<ChooseShared>().query_words[g + 8] + t;
  Fragment<int32_t> sums[4]{};
#pragma unroll 1
  for (int first = 0; first < words; first += 4 * kKeyLoads) {
    uint4 loaded[kKeyLoads];
    // A word past the head's end is read from its last one, and meets zeros in the queries.
#pragma unroll
    for (int i = 0; i < kKeyLoads; ++i) loaded[i] = chunks[min(first + 4 * i + t, words - 1) * (kPageBlocks / 4)];
    pin_loads();
#pragma unroll
    for (int i = 0; i < kKeyLoads; i += 2) {
      const int word = first + 4 * i;
      const uint2 upper_words{upper[word], upper[word + 4]}, lower_words{lower[word], lower[word + 4]};
      multiply_tile(upper_words, lower_words, {loaded[i].x, loaded[i + 1].x}, sums[0]);
      multiply_tile(upper_words, lower_words, {loaded[i].y, loaded[i + 1].y}, sums[1]);
      multiply_tile(upper_words, lower_words, {loaded[i].z, loaded[i + 1].z}, sums[2]);
      multiply_tile(upper_words, lower_words, {loaded[i].w, loaded[i + 1].w}, sums[3]);
    }
  }
  int32_t own = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {  // For the page's block 8 * t + i.
    int32_t sum = max(sums[i % 4].at[i / 4], 0) + max(sums[i % 4].at[2 + i / 4], 0);
#pragma unroll
    for (int distance = 4; distance < kWarp; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (i == g) own = sum;
  }
  return own;
}

// Each thread takes a run of the blocks, so that a prefix sum tells it where its own go in the list.
__device__ inline void list_best(const ChooseBlocks& op, int row, const uint32_t* scores) {
  constexpr int kDepth = 8;
  ChooseShared& memory = shared<ChooseShared>();
  const int count = op.complete_blocks(row);
  const auto load = [&](int i) { return scores[i]; };
  const auto for_each = [&](auto visit) {
    for_each_loaded<kDepth>(thread_index(), kChooseThreads, count, load, [&](int, uint32_t score) { visit(score, 0); });
  };
  const uint32_t least = memory.selector.find_cut(for_each, {}, {uint32_t(op.most_chosen), 0}).least_key;

  const int run = ceil_div(count, kChooseThreads), begin = thread_index() * run, end = min(begin + run, count);
  uint64_t counts = 0;  // Of better scores in the upper half, and of ties in the lower.
  for_each_loaded<kDepth>(begin, 1, end, load,
                          [&](int, uint32_t score) { counts += uint64_t{score > least} << 32 | (score == least); });
  const PrefixSum sums = memory.reducer.prefix_sum(counts);
  const int winning_ties = op.most_chosen - int(sums.total >> 32);
  int ties = int(uint32_t(sums.before));
  int32_t* next = op.chosen_by(row) + int(sums.before >> 32) + min(ties, winning_ties);
  for_each_loaded<kDepth>(begin, 1, end, load, [&](int i, uint32_t score) {
    if (score > least || (score == least && ties < winning_ties)) *next++ = i;
    ties += score == least;
  });
  if (thread_index() == 0) op.chosen_by(row)[op.most_chosen] = op.fixed_entry(row, op.most_chosen);
}

__global__ void __launch_bounds__(kChooseThreads)
    choose_blocks(const __grid_constant__ ChooseBlocks op, Context context) {
  const KernelScope scope(context);
  const int row = blockIdx.x, part = blockIdx.y, count = op.complete_blocks(row);
  const int parts = min(int(gridDim.y), ceil_div(count, kChooseWarps * kPageBlocks));
  wait_for_previous_kernel();
  if (!op.has_to_choose(row)) {
    for (int entry = thread_index(); part == 0 && entry <= op.most_chosen; entry += kChooseThreads) {
      op.chosen_by(row)[entry] = op.fixed_entry(row, entry);
    }
    return;
  }
  if (part >= parts) return;

  uint32_t* scores = static_cast<uint32_t*>(context.work) + int64_t{row} * scores_per_row(op);
  const float query_scale = quantize_queries(op, row);
#pragma unroll 1
  for (int page = part * kChooseWarps + warp_index(); page * kPageBlocks < count; page += parts * kChooseWarps) {
    const int64_t index = op.cache.index(op.rows[row].sequence, page * kPageBlocks);
    const float key_scale = op.cache.scales[index + own_block()];
    const uint32_t score = key_of(float(sum_over_heads(op.cache, index)) * key_scale * query_scale);
    const int block = page * kPageBlocks + own_block();
    scores[block] = score;
    if (block < count && score == kKeyOfInfinity) op.fault_marks[row][0] = NAN;
  }
  uint32_t* arrivals = static_cast<uint32_t*>(context.zeroed) + row;
  if (shared<ChooseShared>().reducer.is_last_to_arrive(arrivals, parts)) list_best(op, row, scores);
}

void plan_choose_blocks(Plan& plan, const ChooseBlocks& op) {
  require_aligned(op.cache.keys, "the blocks' keys");
  for (int first = 0; first < op.queries.rows; first += kRowsPerLaunch) {
    ChooseBlocks slice = op;
    slice.rows += first;
    slice.chosen = op.chosen_by(first);
    slice.queries = slice_from(op.queries, first);
    slice.fault_marks = slice_from(op.fault_marks, first);
    const int rows = slice.queries.rows, most_parts = ceil_div(scores_per_row(op), kChooseWarps * kPageBlocks);
    const dim3 grid(rows, std::max(1, std::min(plan.device.multiprocessors / rows, most_parts)));
    plan.reserve_zeroed(sizeof(uint32_t) * rows);
    plan.reserve_work(sizeof(uint32_t) * rows * scores_per_row(op));
    add_launch(plan, "choose_blocks", choose_blocks, {grid, kChooseThreads, sizeof(ChooseShared)}, slice);
  }
}

}  // namespace orbitquant::gpu
