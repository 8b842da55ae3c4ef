// A prompt's attention over an INT8 cache: a block walks its batch through all segments, in order.
//
// The registers hold one segment's sums. The totals of the segments before it wait in the output, which a lane
// touches once for 512 positions.
#include "int8-subwarp/walk.cuh"

namespace orbitquant::gpu {

template <int kElements>
__global__ void __launch_bounds__(kWalkThreads, walking_blocks(kElements))
    prompt_attention(const __grid_constant__ Int8AttentionArgs args, Context context) {
  const KernelScope scope(context);
  QueryTable& table = shared<WalkShared<kElements>>().table(args.op);
  const int parts = ceil_div(args.op.cache.head_size, kElements);
  // The last rows see the most, so they start first.
  const Batch batch = Batch::of_prompt(args, table, blockIdx.y / parts, gridDim.x - 1 - blockIdx.x);
  const int first = batch.positions.first_segment(), end = batch.positions.end_segment();
  Walk<kElements> walk(args, batch, blockIdx.y % parts);
  wait_for_previous_kernel();
  walk.start(first);
  batch.load();

  Denominator totals[2] = {Denominator::empty(), Denominator::empty()};
  const auto out = [&](int half) { return reinterpret_cast<float4*>(batch.floats(args.op.out, walk.slot(half))); };
#pragma unroll 1
  for (int segment = first;; ++segment) {
    walk.read(segment, segment + 1);
    const Rescaling rescalings[2] = {totals[0].add(walk.denominator(0)), totals[1].add(walk.denominator(1))};
    float4* const outs[2] = {out(0), out(1)};
    // All loads come before the first store, which the compiler would not move them past.
    if (segment > first) {
      walk.for_each_sum(
          [&](int half, int chunk, float4& sums) { sums = rescalings[half].add(outs[half][chunk], sums); });
    }
    if (segment == end - 1) break;
    walk.for_each_sum([&](int half, int chunk, float4 sums) { outs[half][chunk] = sums; });
  }
  const auto factor = [&](int half) { return totals[half].final_factor(args.op, table.queries[walk.slot(half)].head); };
  const float factors[2] = {factor(0), factor(1)};
  float4* const outs[2] = {out(0), out(1)};
  walk.for_each_sum([&](int half, int chunk, float4 sums) { outs[half][chunk] = scaled(sums, factors[half]); });
}

// A few new tokens behind a long conversation would leave most of a GPU idle, unless their segments are split as a
// step's are. runtime/engine/footprint.py plans for these limits.
bool runs_as_step(const Attention& prompt, const Device& device) {
  constexpr int kMostRows = 256, kLeastSegments = 4;
  constexpr size_t kMostScratchBytes = 128 << 20;
  const int rows = prompt.queries.rows;
  if (rows <= kMaxDecodeRows) return true;
  const int blocks = ceil_div(rows * prompt.group(), kMostBatchQueries) * prompt.cache.heads;
  return blocks < device.multiprocessors && segments_per_query(prompt) >= kLeastSegments && rows <= kMostRows &&
         partials_bytes(prompt) <= kMostScratchBytes;
}

void plan_prompt_attention(Plan& plan, const Attention& op) {
  with_walk_for(op.cache.head_size, [&]<int kElements>() {
    const Int8AttentionArgs args = WalkShared<kElements>::fitting_args(op, nullptr);
    const int batches = ceil_div(op.queries.rows * op.group(), args.batch_queries);
    const dim3 grid(batches, op.cache.heads * ceil_div(op.cache.head_size, kElements));
    const Shape shape{grid, kWalkThreads, WalkShared<kElements>::bytes(args)};
    add_launch(plan, "prompt_attention", prompt_attention<kElements>, shape, args);
  });
}

}  // namespace orbitquant::gpu
