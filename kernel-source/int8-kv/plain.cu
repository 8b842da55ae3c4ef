// Attention written to be read: the order of every sum, which the ordered kernel must reproduce
// bit for bit. One block per row and query head, and no attempt at speed.
#include "common/collectives.cuh"
#include "int8-kv/append.cuh"
#include "int8-kv/order.cuh"

namespace orbitquant::gpu {

constexpr int kPlainThreads = kMaxHeadSize;  // One for each element of the output.

struct PlainShared {
  BlockReducer reducer;
  float scores[kLongestChunk];
};

// One query head's view of the cache.
struct PlainHead {
  const Attention& op;
  Row row;
  const float* query;
  int cache_head;

  __device__ float element(const void* table, int position, int j) const {
    const int64_t at = op.cache.index(row.sequence, cache_head, position) * op.cache.head_size + j;
    if (op.cache.key_scales) return static_cast<const int8_t*>(table)[at];
    return from_bf16(static_cast<const uint16_t*>(table)[at]);
  }

  __device__ float scale(const float* scales, int position) const {
    return scales ? scales[op.cache.index(row.sequence, cache_head, position)] : 1;
  }

  // By a warp. Each lane adds up one piece from first to last; the pieces are added as a balanced tree.
  __device__ float score(int position) const {
    const int size = op.cache.head_size, lane = lane_index();
    float piece = 0;
    for (int j = lane * kPiece; j < min((lane + 1) * kPiece, size); ++j) {
      piece = fmaf(query[j], element(op.cache.keys, position, j), piece);
    }
    const float score = reduce_lanes(piece, Add{}) * scale(op.cache.key_scales, position) * op.scale;
    return op.key_bias ? score + bias_share(position) * op.scale : score;
  }

  // Likewise, but the key's lanes take the entries in turn.
  __device__ float bias_share(int position) const {
    const int size = op.cache.head_size, lanes = lanes_per_key(size), pairs = op.rope.pairs;
    const float* angles = op.rope.table + int64_t{position + row.rope_offset} * 2 * pairs;
    float part = 0;
    for (int j = lane_index(); j < 2 * pairs && lane_index() < lanes; j += lanes) {
      part = fmaf(bias_coefficient(query, op.key_bias + cache_head * size, pairs, j), angles[j], part);
    }
    return reduce_lanes(part, Add{});
  }

  // Fills block.scores, and returns the greatest.
  __device__ float score_chunk(PlainShared& block, int begin, int size) const {
    __syncthreads();
    float peak = -INFINITY;
    for (int i = warp_index(); i < size; i += kPlainThreads / kWarp) {
      const float value = score(begin + i);
      if (lane_index() == 0) block.scores[i] = value;
      peak = fmaxf(peak, value);
    }
    return block.reducer.reduce(peak, Max{});
  }
};

__global__ void __launch_bounds__(kPlainThreads, 1)
    plain_attention(const __grid_constant__ Attention op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  auto& block = shared<PlainShared>();
  const int size = op.cache.head_size, j = thread_index(), strands = count_strands(size);
  const int row = blockIdx.x, query_head = blockIdx.y, group = gridDim.y / op.cache.heads;
  const PlainHead head{op, op.rows[row], op.queries[row] + query_head * size, query_head / group};
  float* out = op.out[row] + query_head * size;
  if (!head.row.active) {
    if (j < size) out[j] = 0;
    return;
  }

  const Chunks chunks(op, head.row.position);
  float peak = -INFINITY;
  for (int chunk = 0; chunk < chunks.count; ++chunk) {
    peak = fmaxf(peak, head.score_chunk(block, chunks.begin(chunk), chunks.size(chunk)));
  }

  // Positions add up within a strand, strands within a chunk, and chunks at last: each in rising order.
  float sum = 0, mass = 0;
  for (int chunk = 0; chunk < chunks.count; ++chunk) {
    const float chunk_peak = head.score_chunk(block, chunks.begin(chunk), chunks.size(chunk));
    if (j >= size) continue;
    float chunk_sum = 0, chunk_mass = 0;
    for (int strand = 0; strand < strands; ++strand) {
      float strand_sum = 0, strand_mass = 0;
      for (int i = strand; i < chunks.size(chunk); i += strands) {
        const int position = chunks.begin(chunk) + i;
        const float weight = expf(block.scores[i] - chunk_peak);
        const float value = head.element(op.cache.values, position, j);
        strand_sum = fmaf(weight * head.scale(op.cache.value_scales, position), value, strand_sum);
        strand_mass += weight;
      }
      chunk_sum += strand_sum, chunk_mass += strand_mass;
    }
    const float chunk_weight = expf(chunk_peak - peak);
    sum = fmaf(chunk_weight, chunk_sum, sum), mass = fmaf(chunk_weight, chunk_mass, mass);
  }
  if (j < size) out[j] = sum / mass;
}

void plan_plain_attention(Plan& plan, const Attention& op) {
  require_supported(op.cache);
  const dim3 grid(op.queries.rows, op.queries.columns / op.cache.head_size);
  add_launch(plan, "plain_attention", plain_attention, {grid, kPlainThreads, sizeof(PlainShared)}, op);
}

}  // namespace orbitquant::gpu
