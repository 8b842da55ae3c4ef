// A decode step's attention over a BF16 cache, in float32, optionally with the KvAppend before it, in one launch.
//
// The grid is (cache head and batch of its query heads, row, chunk). It is fixed at capture for the
// whole capacity; a block whose chunk the row does not have yet leaves after the wait, and such
// blocks come last. The last block to finish merges the chunks in order, so it does not matter
// which one that is.
#include "bf16-kv/chunk.cuh"
#include "int8-kv/append.cuh"

namespace orbitquant::gpu {

struct AttentionArgs {
  Attention op;
  KvAppend append;
  bool fused;
};

__device__ inline int own_row() { return blockIdx.y; }
__device__ inline int own_chunk() { return blockIdx.z; }

// The query heads that a block serves.
template <int kHeads>
struct HeadBatch {
  int cache_head, first, count;

  __device__ explicit HeadBatch(const Attention& op) {
    const int group = op.queries.columns / op.cache.head_size / op.cache.heads, batches = ceil_div(group, kHeads);
    const int skipped = blockIdx.x % batches * kHeads;
    cache_head = blockIdx.x / batches, first = cache_head * group + skipped, count = min(kHeads, group - skipped);
  }
};

// What a chunk leaves in scratch memory for each query head: its sums, then its peak and its mass.
struct Partials {
  float* data;
  int head_size;

  __device__ Partials(const Attention& op, Context context, int first_head) {
    head_size = op.cache.head_size;
    const int64_t head = int64_t{own_row()} * (op.queries.columns / head_size) + first_head;
    data = static_cast<float*>(context.work) + head * gridDim.z * (head_size + 2);
  }

  __device__ float* sums(int head, int chunk) const { return data + (head * gridDim.z + chunk) * (head_size + 2); }
  __device__ float& peak(int head, int chunk) const { return sums(head, chunk)[head_size]; }
  __device__ float& mass(int head, int chunk) const { return sums(head, chunk)[head_size + 1]; }
};

// A warp for each head. Heads beyond the batch get zeros, and their results are dropped.
template <int kHeads>
__device__ void load_query(ChunkShared<kHeads>& block, const AttentionArgs& args, HeadBatch<kHeads> batch) {
  const Attention& op = args.op;
  const int size = op.cache.head_size, head = batch.first + warp_index();
  const bool exists = warp_index() < batch.count;
  float* query = block.queries[warp_index()];
  if (args.fused && exists) {
    for_each_element(HeadVector::query(args.append, own_row(), head), size, [&](int j, float element) {
      query[j] = element;
      if (own_chunk() == 0) op.queries[own_row()][head * size + j] = element;
    });
  } else {
    const auto load = [&](int j) { return exists ? op.queries[own_row()][head * size + j] : 0; };
    for_each_in_head(size, load, [&](int j, float element) { query[j] = element; });
  }
  if (!op.key_bias) return;
  __syncwarp();
  const auto coefficient = [&](int j) { return op.bias_factor(query, batch.cache_head, j); };
  for_each_in_head(2 * op.rope.pairs, coefficient,
                   [&](int j, float value) { block.bias_coefficients[warp_index()][j] = value; });
}

// A block stores every new key and value that it is about to read, whichever row brings it. So it
// never depends on another block, and blocks that share a position write the same bytes to it.
__device__ inline void append_within(const KvAppend& op, int sequence, int head, int begin, int size, bool is_value) {
#pragma unroll 1
  for (int row = 0; row < op.qkv.rows; ++row) {
    const Row place = op.rows[row];
    if (place.active && place.sequence == sequence && place.position >= begin && place.position < begin + size) {
      append_head(op, row, head, is_value);
    }
  }
}

// What a head's sink, if it has one, adds to a mass that is counted from `peak`.
__device__ inline float sink_mass(const Attention& op, int head, float peak) {
  return op.sinks ? expf(op.sinks[head] - peak) : 0;
}

template <int kHeads>
__device__ void merge_chunks(ChunkShared<kHeads>& block, const Attention& op, HeadBatch<kHeads> batch,
                             Partials partials, int chunks, float* out) {
  const int heads = batch.count;
  if (const int head = warp_index(); head < heads) {
    float peak = -INFINITY;
    for (int chunk = lane_index(); chunk < chunks; chunk += kWarp) peak = fmaxf(peak, partials.peak(head, chunk));
    peak = reduce_lanes(peak, Max{});
    if (lane_index() == 0) block.sink_masses.of[head] = sink_mass(op, batch.first + head, peak);
    for (int chunk = lane_index(); chunk < chunks; chunk += kWarp) {
      block.merge_terms[head][chunk] = {expf(partials.peak(head, chunk) - peak), partials.mass(head, chunk)};
    }
  }
  __syncthreads();
  for (int at = thread_index(); at < heads * partials.head_size; at += kChunkThreads) {
    const int head = at / partials.head_size, j = at % partials.head_size;
    const auto load = [&](int chunk) { return partials.sums(head, chunk)[j]; };
    Totals totals{};
    for_each_loaded<kBytesInFlight / sizeof(float)>(0, 1, chunks, load, [&](int chunk, float sum) {
      const auto [weight, mass] = block.merge_terms[head][chunk];
      totals = {fmaf(weight, sum, totals.sum), fmaf(weight, mass, totals.mass)};
    });
    out[at] = totals.sum / (totals.mass + block.sink_masses.of[head]);
  }
}

template <int kHeads>
__global__ void __launch_bounds__(kChunkThreads, 2)
    split_attention(const __grid_constant__ AttentionArgs args, Context context) {
  const KernelScope scope(context);
  auto& block = shared<ChunkShared<kHeads>>();
  const Attention& op = args.op;
  const Cache& cache = op.cache;
  const HeadBatch<kHeads> batch(op);
  const int chunk = own_chunk(), head_size = cache.head_size;
  float* out = op.out[own_row()] + batch.first * head_size;

  // No kernel writes the page table. The cache cannot be read before the wait, but it can be on its way to L2.
  const Row row = op.rows[own_row()];
  if (op.chosen) wait_for_previous_kernel();  // Which has made the choice.
  const Chunks chunks(op, own_row());
  if (chunk >= chunks.count) return wait_for_previous_kernel();
  const int begin = chunks.begin(chunk), size = chunks.size(chunk);
  for (int i = thread_index(); row.active && i < size; i += kChunkThreads) {
    block.cache_indices[i] = cache.index(row.sequence, batch.cache_head, op.position_of(own_row(), begin + i));
  }
  __syncthreads();
  const CacheRows keys{static_cast<const uint16_t*>(cache.keys), block.cache_indices, head_size};
  const CacheRows values{static_cast<const uint16_t*>(cache.values), block.cache_indices, head_size};
  const bool tends_cache = row.active && !op.chosen && warp_index() >= kChunkWarps - 2,
             is_value = warp_index() == kChunkWarps - 1;
  if (tends_cache && is_value) values.prefetch(begin, size);
  else if (tends_cache) keys.prefetch(begin, size);
  if (row.active && args.fused && warp_index() < batch.count) {
    prefetch_head_constants(args.append, row, batch.first + warp_index(), batch.cache_head);
  }
  wait_for_previous_kernel();

  if (warp_index() < kHeads) load_query(block, args, batch);
  else if (tends_cache && args.fused) append_within(args.append, row.sequence, batch.cache_head, begin, size, is_value);
  if (!row.active) {
    for (int at = thread_index(); at < batch.count * head_size; at += kChunkThreads) out[at] = 0;
    return;
  }
  __syncthreads();

  score_keys(block, keys, size, op.scale);
  if (op.key_bias) add_bias_shares(block, op, begin + row.rope_offset, size);
  exponentiate(block, size);
  weigh_values(block, values, size);

  const Partials partials(op, context, batch.first);
  for (int at = thread_index(); at < batch.count * head_size; at += kChunkThreads) {
    const int head = at / head_size, j = at % head_size;
    const Totals totals = add_up_strands(block, head_size, head, j);
    if (chunks.count == 1) {  // Merging one chunk would multiply by exp(0).
      out[at] = totals.sum / (totals.mass + sink_mass(op, batch.first + head, block.peak(head)));
      continue;
    }
    partials.sums(head, chunk)[j] = totals.sum;
    if (j == 0) partials.peak(head, chunk) = block.peak(head), partials.mass(head, chunk) = totals.mass;
  }
  uint32_t* arrivals = static_cast<uint32_t*>(context.zeroed) + own_row() * gridDim.x + blockIdx.x;
  if (chunks.count > 1 && block.reducer.is_last_to_arrive(arrivals, chunks.count)) {
    merge_chunks(block, op, batch, partials, chunks.count, out);
  }
}

// One instance serves groups of one or two heads, and another the rest, four heads to a block.
void plan_bf16_attention(Plan& plan, const Attention& op, const KvAppend* fused) {
  require_supported(op.cache);
  const int rows = op.queries.rows, query_heads = op.queries.columns / op.cache.head_size;
  const int group = query_heads / op.cache.heads, chunks = Chunks::most(op);
  if (chunks > kLongestChunk) throw std::invalid_argument("attention takes at most 1048576 positions");
  const bool wide = group > 2;
  const dim3 grid(op.cache.heads * ceil_div(group, wide ? 4 : 2), rows, chunks);
  plan.reserve_zeroed(sizeof(uint32_t) * grid.x * rows);
  plan.reserve_work(sizeof(float) * rows * query_heads * chunks * (op.cache.head_size + 2));
  add_launch(plan, fused ? "kv_append+bf16_attention" : "bf16_attention",
             wide ? split_attention<4> : split_attention<2>,
             {grid, kChunkThreads, wide ? sizeof(ChunkShared<4>) : sizeof(ChunkShared<2>)},
             AttentionArgs{op, fused ? *fused : KvAppend{}, fused != nullptr});
}

}  // namespace orbitquant::gpu
