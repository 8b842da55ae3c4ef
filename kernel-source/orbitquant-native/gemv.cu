// Matmul for 1 to 8 rows. For one, it can include the RmsQuant that feeds it.
//
// The grid is about one block per multiprocessor, and tiles are dealt to blocks in turn. Within a
// block, a team of `split` warps shares a tile, each warp taking a run of its steps. The split
// depends on the matrix alone, so that the float formats add in one order on every GPU and at every
// batch size; INT32 sums are exact in any order.
//
// A block takes half of a multiprocessor's registers. The next kernel's block fits beside it, and
// has its first weights in registers and more in L2 by the time this one ends. It is released only
// once the previous kernel has gone, so that a multiprocessor that holds one of this kernel's blocks
// has room for one of the next and not two. One that this kernel leaves empty can still take two.
// After a large attention, program.cpp does not let it start early at all.
#include "orbitquant-native/epilogue.cuh"
#include "orbitquant-native/products.cuh"
#include "rms-quant/rms_quant.cuh"

namespace orbitquant::gpu {

constexpr int kGemvWarps = kRowThreads / kWarp;
constexpr int kBusyWarps = 128 * kGemvWarps;  // Enough to give nearly all of an H100's multiprocessors a block.

struct GemvArgs {
  Matmul op;
  RmsQuant quant;
  Codebook codebook;
  int tiles, tiles_per_round;
  int steps;         // Of a tile.
  int split, share;  // A tile's team has `split` warps, a power of two, and each takes `share` steps.
  int prefetch_steps;
};

__device__ inline int place_in_team(const GemvArgs& args) { return warp_index() & (args.split - 1); }

// When fused, the quantized row follows this struct, and a RowBuffer follows that.
struct alignas(16) GemvShared {
  Fragment<int32_t> partial_sums[kGemvWarps][kWarp];
  BlockReducer reducer;
  float token_scale;
};

// One warp's run of steps through one tile, with the next steps on their way to registers and more to L2.
template <Format kFormat>
class WeightStream {
 public:
  __device__ explicit WeightStream(const GemvArgs& args) : args_(args) {}

  __device__ void open(int tile) {
    const Matrix& weight = args_.op.weight;
    const int64_t origin = int64_t{tile} * args_.steps + first_step();
    levels_ = static_cast<const uint4*>(weight.data) + origin * kStride + lane_index();
    if constexpr (kGrouped) scales_ = weight.group_scales + origin * kTileRows + lane_index() / 4;
    const int count = count_steps();
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (i < count) ring_[i] = load(i);
    }
    prefetch(kDepth, min(kDepth + args_.prefetch_steps, count));
  }

  __device__ auto multiply(const Activations& x) {
    Product<kFormat> product;
    typename Product<kFormat>::Reader reader(x);
    reader.skip(first_step());
    for (int left = count_steps(); left > 0; left -= kDepth) {
      levels_ += kDepth * kStride;
      if constexpr (kGrouped) scales_ += kDepth * kTileRows;
      prefetch(max(args_.prefetch_steps, kDepth), min(args_.prefetch_steps + kDepth, left - kDepth));
      // A step past the end multiplies by zeros. A branch would keep its input from being read early.
      decltype(reader.read(0, true)) inputs[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) inputs[i] = reader.read(i, i < left);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        product.add(args_.codebook, ring_[i], inputs[i]);
        if (kDepth + i < left) ring_[i] = load(i);
      }
      reader.skip(kDepth);
    }
    return product.result();
  }

 private:
  static constexpr bool kGrouped = kFormat == Format::int8_groups;
  static constexpr int kStride = step_bytes(kFormat) / sizeof(uint4);
  // Four steps a warp are 32 KB a block, twice what hides an H100's latency (estimate). Formats with more
  // than levels and 16 bytes of a token in a step have registers for fewer.
  static constexpr bool kIsPlain = kFormat == Format::codebook4 || kFormat == Format::int8;
  static constexpr int kDepth = kFormat == Format::bf16 ? 2 : kIsPlain ? 4 : 3;

  __device__ int first_step() const { return min(place_in_team(args_) * args_.share, args_.steps); }
  __device__ int count_steps() const { return min(args_.share, args_.steps - first_step()); }

  __device__ void prefetch(int begin, int end) const {
    if (begin < end) prefetch_range(levels_ - lane_index() + begin * kStride, (end - begin) * step_bytes(kFormat));
  }

  __device__ Step load(int step) const {
    Step loaded = load_step<kFormat>(levels_ + step * kStride);
    if constexpr (kGrouped) {
      loaded.upper_scale = __ldg(scales_ + step * kTileRows);
      loaded.lower_scale = __ldg(scales_ + step * kTileRows + 8);
    }
    return loaded;
  }

  const GemvArgs& args_;
  const uint4* levels_ = nullptr;
  const uint16_t* scales_ = nullptr;
  Step ring_[kDepth]{};
};

// Quantizes the row into shared memory. The last block, which has the fewest tiles, also writes it out.
__device__ inline void quantize_into(GemvShared& block, const RmsQuant& op) {
  const int bytes = quantized_row_bytes(op);
  char* values = reinterpret_cast<char*>(&block + 1);
  const float scale = RowQuantizer<false>(op, RowBuffer(values + bytes, op.out.columns), block.reducer)(0, values);
  if (thread_index() == 0) block.token_scale = scale;
  __syncthreads();
  if (blockIdx.x == gridDim.x - 1) {
#pragma unroll 1
    for (int i = thread_index(); i < bytes / 16; i += kRowThreads) {
      static_cast<uint4*>(op.out.values)[i] = reinterpret_cast<const uint4*>(values)[i];
    }
    if (thread_index() == 0) *op.out.scales = scale;
  }
}

__device__ inline bool is_wanted(const Matmul& op, int tile, int tiles) {
  if (tile >= tiles || !op.wanted_tiles) return tile < tiles;
  return __any_sync(kAllLanes, lane_index() < op.x.rows && op.wanted_tiles[lane_index() * tiles + tile]);
}

// Leaves the team's total in its first warp.
template <typename Sum>
__device__ void add_up_team(GemvShared& block, const GemvArgs& args, Fragment<Sum>& sums) {
  const auto slot = [&](int warp) { return reinterpret_cast<Fragment<Sum>*>(block.partial_sums[warp]) + lane_index(); };
  *slot(warp_index()) = sums;
  __syncthreads();
  if (place_in_team(args) == 0) {
#pragma unroll 4
    for (int member = 1; member < args.split; ++member) {
      const Fragment<Sum> part = *slot(warp_index() + member);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at[i] += part.at[i];
    }
  }
  __syncthreads();
}

template <Format kFormat, bool kFused>
__global__ void __launch_bounds__(kRowThreads, 2) gemv(const __grid_constant__ GemvArgs args, Context context) {
  const KernelScope scope(context);
  auto& block = shared<GemvShared>();
  const Matmul& op = args.op;
  // The block's teams take tiles first, first + gridDim.x, ...
  const auto own_tile = [&](int first) { return first + (warp_index() >> (__ffs(args.split) - 1)) * gridDim.x; };

  WeightStream<kFormat> stream(args);
  RowPair scales{};
  constexpr bool kHoldsScales = kFormat != Format::bf16;  // Its 16 sums leave no registers to load them early.
  const auto open_if_wanted = [&](int tile) {
    if (!is_wanted(op, tile, args.tiles)) return false;
    stream.open(tile);
    if (kHoldsScales) scales = read_pair(op.weight.scales, tile);
    return true;
  };

  // Asked for first, or the prologue would queue behind megabytes of weights.
  if constexpr (kFused) prefetch_mixing(args.quant);
  if (op.bias && warp_index() == 2 && blockIdx.x == 0) prefetch_lines(op.bias, args.tiles * kTileRows * sizeof(float));
  if (op.wanted_tiles) wait_for_previous_kernel();
  bool wanted = open_if_wanted(own_tile(blockIdx.x));
  if constexpr (kFused) quantize_into(block, args.quant);
  wait_for_previous_kernel();

  const Activations x = kFused ? Activations{&block + 1, &block.token_scale, 1, op.x.columns} : op.x;
  for (int first = blockIdx.x; first < args.tiles;) {
    decltype(stream.multiply(x)) sums{};
    if (wanted) sums = stream.multiply(x);
    if (args.split > 1) add_up_team(block, args, sums);
    if (wanted && place_in_team(args) == 0) {
      const int tile = own_tile(first);
      const auto find = [&](int row) { return Token{x.scales[row], op.out[row]}; };
      write_tile(op, tile, sums, kHoldsScales ? scales : read_pair(op.weight.scales, tile), op.x.rows, find);
    }
    first += args.tiles_per_round;
    wanted = open_if_wanted(own_tile(first));
  }
}

namespace {

size_t fused_shared_bytes(const RmsQuant& op) {
  return sizeof(GemvShared) + quantized_row_bytes(op) + RowBuffer::bytes(op.out.columns);
}

template <bool kFused>
auto choose_kernel(Format format) {
  switch (format) {
    case Format::codebook4: return gemv<Format::codebook4, kFused>;
    case Format::codebook5: return gemv<Format::codebook5, kFused>;
    case Format::trellis4: return gemv<Format::trellis4, kFused>;
    case Format::trellis3: return gemv<Format::trellis3, kFused>;
    case Format::int8: return gemv<Format::int8, kFused>;
    case Format::int8_groups: return gemv<Format::int8_groups, kFused>;
    case Format::bf16: return gemv<Format::bf16, kFused>;
    case Format::mxfp4: throw std::invalid_argument("the CUDA kernels take MXFP4 weights only as experts");
  }
  throw std::invalid_argument("the weight's format is unknown");
}

}  // namespace

int gemv_team_size(int tiles, int steps) {
  int split = kGemvWarps;
  while (split > 1 && (split > steps || split * tiles > kBusyWarps)) split /= 2;
  return split;
}

// A block would take several rows one after another, where a launch of their own takes them side by side.
bool gemv_can_absorb(const RmsQuant& op) {
  return op.out.rows == 1 && !op.out.group_scales && !needs_float64(op) && fused_shared_bytes(op) <= kSharedLimit;
}

void plan_gemv(Plan& plan, const Matmul& op, const RmsQuant* fused) {
  require_aligned(op.weight.data, "the weight");
  require_aligned(op.x.values, "the activations");
  const Tuning& tuning = plan.tuning;
  const int tiles = count_tiles(op.weight), steps = steps_per_tile(op.weight), split = gemv_team_size(tiles, steps);
  const int blocks = std::min(tiles, plan.device.multiprocessors * tuning.blocks_per_multiprocessor);
  const int64_t prefetch_bytes = int64_t{plan.device.l2_bytes} * tuning.prefetch_percent / 100;
  const int prefetch_steps = prefetch_bytes / (blocks * kGemvWarps * step_bytes(op.weight.format));
  const GemvArgs args{
      .op = op,
      .quant = fused ? *fused : RmsQuant{},
      .codebook = Codebook(op.weight.codebook),
      .tiles = tiles,
      .tiles_per_round = blocks * kGemvWarps / split,
      .steps = steps,
      .split = split,
      .share = ceil_div(steps, split),
      // Few warps have a wanted tile, so each must keep more in flight.
      .prefetch_steps = op.wanted_tiles ? 4 * prefetch_steps : prefetch_steps,
  };
  const Shape shape{dim3(blocks), kRowThreads, fused ? fused_shared_bytes(*fused) : sizeof(GemvShared)};
  if (fused) add_launch(plan, "rms_quant+gemv", choose_kernel<true>(op.weight.format), shape, args);
  else add_launch(plan, "gemv", choose_kernel<false>(op.weight.format), shape, args);
}

}  // namespace orbitquant::gpu
