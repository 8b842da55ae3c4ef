// Plans a decode step's attention over an INT8 cache, and adds up its segments.
#include "int8-kv/step.cuh"

namespace orbitquant::gpu {

constexpr int kMergeThreads = 64;

// A thread takes one element of one query through the segments, in order.
__global__ void __launch_bounds__(kMergeThreads)
    merge_segments(const __grid_constant__ Int8AttentionArgs args, Context context) {
  const KernelScope scope(context);
  const Attention& op = args.op;
  const int row = blockIdx.x, head = blockIdx.y, j = blockIdx.z * kMergeThreads + thread_index();
  const Row place = op.rows[row];
  wait_for_previous_kernel();
  if (!place.active || j >= op.cache.head_size) return;

  struct Term {
    Denominator denominator;
    float sum;
  };
  Partial* const first = Partial::find(args, context, row, head, 0);
  const auto load = [&](int nth) {
    Partial* partial = first + nth * Partial::chunks(op);
    return Term{partial->denominator, reinterpret_cast<const float*>(partial->sums())[j]};
  };
  const Positions visible = Positions::counted_by(op, row);
  Denominator denominator = Denominator::empty();
  float total = 0;
  for_each_loaded<16>(0, 1, visible.end_segment() - visible.first_segment(), load,
                      [&](int, Term term) { total = denominator.add(term.denominator).add(total, term.sum); });
  op.out[row][head * op.cache.head_size + j] = total * denominator.final_factor(op, head);
}

Int8AttentionArgs int8_attention_args(const Attention& op, const KvAppend* fused, int most_queries) {
  require_supported(op.cache);
  require_aligned(op.cache.key_scales, "the keys' scales");
  require_aligned(op.cache.value_scales, "the values' scales");
  require_aligned(op.out[0], "attention's output");
  require_aligned(op.out[1], "each row of attention's output");
  if (op.key_bias) require_aligned(op.rope.table, "the RoPE table");
  if (overlaps(op.queries, op.out)) throw std::invalid_argument("attention cannot write over its queries");
  return {
      op,   fused ? *fused : KvAppend{}, fused != nullptr, std::min(most_queries, op.queries.rows * op.group()), 0, 0,
      false};
}

int segments_per_query(const Attention& op) {
  const int segments = ceil_div(op.most_counted(op.reach), kSegmentPositions);
  return op.window && !op.last_keys ? std::min(segments, ceil_div(op.window, kSegmentPositions) + 1) : segments;
}

size_t partials_bytes(const Attention& op) {
  return sizeof(Partial) * Partial::chunks(op) * segments_per_query(op) * op.group() * op.cache.heads * op.queries.rows;
}

void add_step_launches(Plan& plan, const std::string& name, Int8AttentionKernel kernel, StepBlocks blocks,
                       Int8AttentionArgs args) {
  const Attention& op = args.op;
  const int size = op.cache.head_size, query_heads = op.group() * op.cache.heads, segments = segments_per_query(op);
  args.partials_per_query = segments > 1 ? segments : 0;
  const int64_t prefetch_bytes = int64_t{plan.device.l2_bytes} * plan.tuning.prefetch_percent / 100;
  args.prefetched_segments = prefetch_bytes / (2 * kSegmentPositions * size * op.cache.heads);
  const int resident_blocks = plan.device.multiprocessors * blocks.per_multiprocessor;

  // One sequence fills the GPU once. More blocks would only prepare the same queries again, or find nothing to do.
  const int heads = op.cache.heads * blocks.per_cache_head;
  const int batches = op.is_prompt ? ceil_div(op.queries.rows * op.group(), args.batch_queries)
                                   : op.queries.rows * ceil_div(op.group(), args.batch_queries);
  // A prompt's rows that have chosen their own blocks come as a step with many rows.
  const bool is_one_sequence = op.is_prompt || op.queries.rows > kMaxDecodeRows;
  const int depth = std::clamp(resident_blocks / (is_one_sequence ? batches * heads : heads), 1, segments);
  const int running_blocks = std::min(resident_blocks, batches * heads * depth);
  args.prefetches_values = 2 * running_blocks * kSegmentPositions * size <= plan.device.l2_bytes;
  const dim3 grid(batches, heads, depth);
  add_launch(plan, args.fused ? "kv_append+" + name : name, kernel, {grid, blocks.threads, blocks.shared_bytes}, args);
  if (!args.partials_per_query) return;

  plan.reserve_work(partials_bytes(op));
  const dim3 elements(op.queries.rows, query_heads, ceil_div(size, kMergeThreads));
  add_launch(plan, "merge_segments", merge_segments, {elements, kMergeThreads, 0}, args);
}

}  // namespace orbitquant::gpu
