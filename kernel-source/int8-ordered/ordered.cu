// The default schedule of a decode step: a segment's eight tiles go to eight warps at once.
//
// Each warp reads its tile straight into registers, and nothing else reads it. The tiles' sums then meet in shared
// memory, where they are added in order. So even a single segment takes only as long as one tile.
//
// Rows that have chosen their own blocks run on it too, with another kind of tile.
#include "indexer/gathered_tile.cuh"
#include "int8-kv/step.cuh"

namespace orbitquant::gpu {

constexpr int kOrderedWarps = kSegmentPositions / kTilePositions;
constexpr int kOrderedThreads = kOrderedWarps * kWarp;
constexpr int kRoundPanels = 2;  // Of the values, between barriers.
constexpr int kRoundChunks = kRoundPanels * kPanelElements / 4;
static_assert(kWarpQueries * kRoundChunks == kOrderedThreads);

// The QueryTable follows it.
struct alignas(16) OrderedShared {
  struct TileTotals {
    Denominator denominator;
    float step;
  };
  float4 sums[kOrderedWarps][kWarpQueries][kRoundChunks + 4];  // Padded, so that a warp's stores meet no bank twice.
  TileTotals totals[kOrderedWarps][kWarpQueries];
  GatheredTile::Shared gathered[kOrderedWarps];
};

// A warp's tile of 64 positions that lie side by side. GatheredTile has the same methods.
class StoredTile {
 public:
  __device__ StoredTile(const Int8AttentionArgs& args, GatheredTile::Shared&) : args_(args) {}

  __device__ void open(const Batch& batch, const QueryTable&, int first_position) {
    const Cache& cache = args_.op.cache;
    const int64_t index = cache.index(batch.row.sequence, batch.head, first_position);
    keys_ = {reinterpret_cast<const uint4*>(cache.key_level(index, 0)), kKeyRowChunks,
             reinterpret_cast<const float4*>(cache.key_scales + index),
             reinterpret_cast<const float4*>(cache.value_scales + index)};
    prefetch_range(keys_.key_scales, kTilePositions * sizeof(float));
    prefetch_range(keys_.value_scales, kTilePositions * sizeof(float));
    values_ = reinterpret_cast<const uint4*>(cache.value_level(index, 0));
    if (args_.prefetches_values) prefetch_range(values_, kTilePositions * cache.head_size);
  }

  __device__ void score(TileScores& scores, const Batch& batch, QueryTable& table, const LaneQueries& queries,
                        int first_position) const {
    scores.multiply<2>(args_, table, queries, keys_);
    scores.add_bias(args_, table, batch, queries, first_position);
  }

  __device__ KeyTile keys() const { return keys_; }
  __device__ ValueTile values() const {
    const int row_chunks = args_.op.cache.head_size / 4;
    return {values_, row_chunks, 4 * row_chunks, row_chunks};
  }

 private:
  const Int8AttentionArgs& args_;
  KeyTile keys_{};
  const uint4* values_ = nullptr;
};

template <typename Tile>
class OrderedSegment {
 public:
  __device__ OrderedSegment(const Int8AttentionArgs& args, const Batch& batch, int segment)
      : args_(args),
        batch_(batch),
        segment_(segment),
        first_position_(segment * kSegmentPositions + warp_index() * kTilePositions),
        has_tile_(batch.positions.meets(first_position_, kTilePositions)),
        tile_(args, block().gathered[warp_index()]) {}

  __device__ void attend(Context context) {
    const int size = args_.op.cache.head_size;
    if (has_tile_) weigh_tile();
#pragma unroll 1
    for (int round = 0; round * kRoundChunks < size / 4; ++round) {
      if (has_tile_) {
        share_sums();
        if ((round + 1) * kRoundChunks < size / 4) load_values(round + 1);
      }
      __syncthreads();
      add_up_tiles(context, round);
      __syncthreads();
    }
  }

 private:
  __device__ static OrderedShared& block() { return shared<OrderedShared>(); }
  __device__ static QueryTable& table() { return *reinterpret_cast<QueryTable*>(&block() + 1); }

  __device__ void weigh_tile() {
    tile_.open(batch_, table(), first_position_);
    const LaneQueries queries(table(), 0, batch_.count);
    TileScores scores;
    tile_.score(scores, batch_, table(), queries, first_position_);
    load_values(0);  // They arrive during the softmax.
    weights_ = scores.weigh(queries, tile_.keys(), first_position_);
    if (lane_in_query() != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      block().totals[warp_index()][lane_index() / 4 + 8 * half] = {weights_.denominators[half], weights_.steps[half]};
    }
  }

  __device__ void load_values(int round) {
#pragma unroll
    for (int panel = 0; panel < kRoundPanels; ++panel)
      panels_[panel].load(tile_.values(), round * kRoundPanels + panel);
    pin_loads();
  }

  __device__ void share_sums() const {
#pragma unroll
    for (int panel = 0; panel < kRoundPanels; ++panel) {
      const ValuePanel::Sums sums = panels_[panel].times(weights_);
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const int slot = lane_index() / 4 + 8 * (at / 2), chunk = 8 * panel + ValuePanel::result_chunk(at % 2);
        if (slot < batch_.count) block().sums[warp_index()][slot][chunk] = sums.of[at / 2][at % 2];
      }
    }
  }

  // A thread takes one chunk of one query.
  __device__ void add_up_tiles(Context context, int round) const {
    const int slot = thread_index() / kRoundChunks, place = thread_index() % kRoundChunks;
    const int chunk = round * kRoundChunks + place;
    if (slot >= batch_.count || chunk >= args_.op.cache.head_size / 4) return;
    Denominator denominator = Denominator::empty();
    float4 sums{};
#pragma unroll 2
    for (int tile = 0; tile < kOrderedWarps; ++tile) {
      if (!batch_.positions.meets(segment_ * kSegmentPositions + tile * kTilePositions, kTilePositions)) continue;
      const OrderedShared::TileTotals own = block().totals[tile][slot];
      sums = denominator.add(own.denominator, own.step).add(sums, block().sums[tile][slot][place]);
    }
    SegmentWriter(args_, context, table().queries[slot], segment_, denominator).write(chunk, sums);
  }

  const Int8AttentionArgs& args_;
  const Batch& batch_;
  const int segment_, first_position_;
  const bool has_tile_;  // Whether any query sees this warp's.
  Tile tile_;
  ValuePanel panels_[kRoundPanels]{};
  TileWeights weights_{};
};

__global__ void __launch_bounds__(kOrderedThreads, 2)
    ordered_attention(const __grid_constant__ Int8AttentionArgs args, Context context) {
  const KernelScope scope(context);
  auto& table = *reinterpret_cast<QueryTable*>(&shared<OrderedShared>() + 1);
  const Batch batch = Batch::of_step(args, table, blockIdx.y, blockIdx.x);
  if (!begin_step(args, batch)) return;
  const OwnSegments segments(batch);
#pragma unroll 1
  for (int segment = segments.first; segment < segments.end; segment += gridDim.z) {
    OrderedSegment<StoredTile>(args, batch, segment).attend(context);
  }
}

__global__ void __launch_bounds__(kOrderedThreads, 2)
    gathered_attention(const __grid_constant__ Int8AttentionArgs args, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  auto& table = *reinterpret_cast<QueryTable*>(&shared<OrderedShared>() + 1);
  const Batch batch = Batch::of_row(args, table, blockIdx.y, blockIdx.x);
  const OwnSegments segments(batch);
  if (segments.first >= segments.end) return;
  if (!batch.row.active) return batch.write_zeros();
  batch.load<WordOrder::plain>();
#pragma unroll 1
  for (int segment = segments.first; segment < segments.end; segment += gridDim.z) {
    OrderedSegment<GatheredTile>(args, batch, segment).attend(context);
  }
}

void plan_ordered_attention(Plan& plan, const Attention& op, const KvAppend* fused) {
  const Int8AttentionArgs args = int8_attention_args(op, fused, kWarpQueries);
  const StepBlocks blocks{
      .threads = kOrderedThreads,
      .shared_bytes = sizeof(OrderedShared) + QueryTable::bytes(args),
      .per_cache_head = 1,
      .per_multiprocessor = 2,
  };
  if (op.chosen) add_step_launches(plan, "gathered_attention", gathered_attention, blocks, args);
  else add_step_launches(plan, "ordered_attention", ordered_attention, blocks, args);
}

}  // namespace orbitquant::gpu
