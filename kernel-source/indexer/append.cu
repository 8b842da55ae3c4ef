// IndexAppend: a warp for each row.
#include "int8-kv/append.cuh"

namespace orbitquant::gpu {

struct alignas(16) BlockMean {
  float elements[kMaxHeadSize];
};

__device__ inline void store_token_key(const IndexAppend& op, int row, int64_t index, int place) {
  uint16_t* stored = op.cache.token_key(index, place);
  for_each_in_head(
      op.cache.head_size, [&](int j) { return op.keys[row][j]; },
      [&](int j, float element) { stored[j] = to_bf16(element); });
  if (place != 0) return;
  const float* angles = rope_row(op.rope, op.rows[row]);
  float* kept = op.cache.angles + index * 2 * op.rope.pairs;
  for_each_in_head(2 * op.rope.pairs, [&](int j) { return angles[j]; }, [&](int j, float angle) { kept[j] = angle; });
}

// `source` is, in the lanes 0 to 3, the row that has each of the block's positions, or -1.
__device__ inline void store_block_key(const IndexAppend& op, int64_t index, int source) {
  const IndexCache& cache = op.cache;
  float* mean = shared<BlockMean>().elements;
  int sources[kBlockPositions];
#pragma unroll
  for (int place = 0; place < kBlockPositions; ++place) {
    sources[place] = reduce_lanes(lane_index() == place ? source : -1, Max{});
  }
  const auto average = [&](int j) {
    float sum = 0;
#pragma unroll
    for (int place = 0; place < kBlockPositions; ++place) {
      sum += from_bf16(sources[place] < 0 ? cache.token_key(index, place)[j] : to_bf16(op.keys[sources[place]][j]));
    }
    return sum * (1.0f / kBlockPositions);
  };
  for_each_in_head(cache.head_size, average, [&](int j, float element) { mean[j] = element; });
  __syncwarp();

  const int pairs = op.rope.pairs;
  const float* angles = sources[0] < 0 ? cache.angles + index * 2 * pairs : rope_row(op.rope, op.rows[sources[0]]);
  HeadLevels levels(HeadVector(mean, cache.head_size, op.norm, op.eps, angles, pairs), cache.head_size);
  levels.rotate(cache.rotation_block());
  const float scale = levels.quantize([&](int word, uint32_t four) {
    if (4 * word < cache.head_size) *reinterpret_cast<uint32_t*>(cache.key_word(index, word)) = four;
  });
  if (lane_index() == 0) cache.scales[index] = scale;
}

__global__ void __launch_bounds__(kWarp) index_append(const __grid_constant__ IndexAppend op, Context context) {
  const KernelScope scope(context);
  const Row row = op.rows[blockIdx.x];
  if (!row.active) return wait_for_previous_kernel();
  const int64_t index = op.cache.index(row.sequence, row.position / kBlockPositions);
  const int place = row.position % kBlockPositions;
  const int source = op.row_with(row.position - place + lane_index() % kBlockPositions, blockIdx.x);
  wait_for_previous_kernel();
  if (place == kBlockPositions - 1) store_block_key(op, index, source);
  else store_token_key(op, blockIdx.x, index, place);
}

void plan_index_append(Plan& plan, const IndexAppend& op) {
  require_aligned(op.cache.keys, "the blocks' keys");
  add_launch(plan, "index_append", index_append, {dim3(op.keys.rows), kWarp, sizeof(BlockMean)}, op);
}

}  // namespace orbitquant::gpu
