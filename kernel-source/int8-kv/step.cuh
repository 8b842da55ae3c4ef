// What both schedules of a decode step have in common: a block takes segments, and a second launch adds them up.
//
// The grid is (batch, cache head, z), and a block takes every gridDim.z-th of its batch's segments. Batches that read
// the same segment are neighbours in the grid, so they run at the same time and L2 serves all but the first.
#pragma once

#include "int8-kv/tile.cuh"

namespace orbitquant::gpu {

// What a segment leaves in scratch memory for a query: this, and then the head's sums.
struct alignas(16) Partial {
  Denominator denominator;

  ORBITQUANT_SHARED static int chunks(const Attention& op) { return 1 + op.cache.head_size / 4; }

  // `nth` counts from the query's own first segment.
  __device__ static Partial* find(const Int8AttentionArgs& args, Context context, int row, int head, int nth) {
    const int64_t query = int64_t{row} * args.op.group() * args.op.cache.heads + head;
    return static_cast<Partial*>(context.work) + (query * args.partials_per_query + nth) * chunks(args.op);
  }

  __device__ float4* sums() { return reinterpret_cast<float4*>(this + 1); }
};

// Writes a query's sums over one segment: to its Partial, or divided to the output if no other segment can exist.
class SegmentWriter {
 public:
  __device__ SegmentWriter(const Int8AttentionArgs& args, Context context, Query query, int segment,
                           Denominator denominator)
      : denominator_(denominator) {
    if (!args.partials_per_query) {
      sums_ = reinterpret_cast<float4*>(args.op.out[query.row] + query.head * args.op.cache.head_size);
      factor_ = denominator.final_factor(args.op, query.head);
    } else if (query.visible.meets(segment * kSegmentPositions, kSegmentPositions)) {
      partial_ = Partial::find(args, context, query.row, query.head, segment - query.visible.first_segment());
      sums_ = partial_->sums();
    }
  }

  __device__ void write(int chunk, float4 sums) const {
    if (sums_) sums_[chunk] = scaled(sums, factor_);
    if (partial_ && chunk == 0) partial_->denominator = denominator_;
  }

 private:
  Denominator denominator_;
  Partial* partial_ = nullptr;
  float4* sums_ = nullptr;  // Null if the query sees nothing of the segment.
  float factor_ = 1;
};

// The segments of one block.
struct OwnSegments {
  int first, end;

  __device__ explicit OwnSegments(const Batch& batch)
      : first(batch.positions.first_segment() + blockIdx.z), end(batch.positions.end_segment()) {}

  __device__ bool contain(int segment) const { return segment >= first && (segment - first) % gridDim.z == 0; }
};

// Takes a block through the dependency wait, and loads its queries, with any fused append. An inactive row gets its
// zeros. Returns whether the block has anything to attend to.
__device__ inline bool begin_step(const Int8AttentionArgs& args, const Batch& batch, int part = 0) {
  if (batch.count <= 0 || OwnSegments(batch).first >= OwnSegments(batch).end) {
    wait_for_previous_kernel();
    return false;
  }
  const OwnSegments segments(batch);
  if (batch.row.active) batch.prefetch_constants();
  // No kernel writes the page table. The cache cannot be read before the wait, but it can be on its way to L2.
  const Cache& cache = args.op.cache;
  const bool prefetches = batch.row.active && int(blockIdx.z) < args.prefetched_segments;
#pragma unroll 1
  for (int tile = warp_index(); prefetches && tile < kSegmentPositions / kTilePositions; tile += blockDim.x / kWarp) {
    const int first_position = segments.first * kSegmentPositions + tile * kTilePositions;
    if (!batch.positions.meets(first_position, kTilePositions)) continue;
    const int64_t index = cache.index(batch.row.sequence, batch.head, first_position);
    prefetch_range(cache.key_level(index, 0), kTilePositions * cache.head_size);
    prefetch_range(cache.value_level(index, 0), kTilePositions * cache.head_size);
  }
  wait_for_previous_kernel();
  batch.load(segments, blockIdx.z == 0 && part == 0);
  if (!batch.row.active) batch.write_zeros();
  return batch.row.active;
}

using Int8AttentionKernel = void (*)(Int8AttentionArgs, Context);

// How a schedule wants its blocks.
struct StepBlocks {
  int threads;
  size_t shared_bytes;
  int per_cache_head;      // Each takes a part of the head's elements.
  int per_multiprocessor;  // That fit at once.
};

// Checks what the kernels assume of an op. A block takes up to `most_queries`.
Int8AttentionArgs int8_attention_args(const Attention& op, const KvAppend* fused, int most_queries);
void add_step_launches(Plan& plan, const std::string& name, Int8AttentionKernel kernel, StepBlocks blocks,
                       Int8AttentionArgs args);

}  // namespace orbitquant::gpu
