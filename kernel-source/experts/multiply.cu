// ExpertMatmul, for any number of rows. The grid is (tiles of an expert, group), and a warp takes a whole tile.
//
// Which weights to read is known only after the dependency wait. So a warp first asks L2 for all of
// its tile, and then takes it in batches. A group of more than 8 slots goes over the tile again
// for each 8, and finds it in L2. A long prompt has many such groups, and so goes to Triton's grouped product instead.
#include "orbitquant-native/epilogue.cuh"
#include "orbitquant-native/products.cuh"

namespace orbitquant::gpu {

constexpr int kExpertWarps = 4;

struct ExpertArgs {
  ExpertMatmul op;
  Codebook codebook;
  int steps;  // Of a tile.
};

// The slots that a warp takes through its tile at once. A lane multiplies BF16 weights by all tokens, which must then
// lie in one table. So those go one at a time.
ORBITQUANT_SHARED constexpr int slots_at_once(Format format) {
  return format == Format::bf16 ? 1 : format == Format::mxfp4 ? Product<Format::mxfp4>::kTokens : kMaxDecodeRows;
}

// What this lane reads of the inputs of `count` slots, as a table of one row.
template <Format kFormat>
__device__ Activations own_input(const ExpertMatmul& op, const int32_t* slots, int count) {
  const Activations& x = op.product.x;
  const auto first_column = [&](int token) {
    return int64_t{op.input_of(slots[min(token, count - 1)])} * padded_columns(x.columns);
  };
  char* values = static_cast<char*>(x.values);
  if constexpr (kFormat == Format::mxfp4) {
    values += first_column(Product<kFormat>::token_in(lane_index() / 8));
    const int64_t first_group = first_column(Product<kFormat>::token_in(lane_index() % 4)) / kGroupColumns;
    return {values, nullptr, 1, x.columns, x.group_scales + first_group};
  } else {
    constexpr int kValueBytes = kFormat == Format::bf16 ? 4 : 1;
    return {values + first_column(lane_index() / 4) * kValueBytes, nullptr, 1, x.columns};
  }
}

// `tile` counts through all experts. `x` is this lane's own token, as a table of one row.
template <Format kFormat>
__device__ auto multiply_steps(const ExpertArgs& args, int tile, const Activations& x) {
  // A step of MXFP4 takes the most registers, and five divide the 45 steps of gpt-oss's width.
  constexpr int kDepth = kFormat == Format::mxfp4 ? 5 : has_codebook(kFormat) || kFormat == Format::int8 ? 8 : 4;
  constexpr int kStride = step_bytes(kFormat) / sizeof(uint4);
  const Matrix& weight = args.op.product.weight;
  const int64_t origin = int64_t{tile} * args.steps;
  Product<kFormat> product;
  typename Product<kFormat>::Reader reader(x);
#pragma unroll 1
  for (int first = 0; first < args.steps; first += kDepth) {
    Step steps[kDepth]{};
    decltype(reader.read(0, true)) inputs[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      // A step past the end reads the last one again, and multiplies it by zeros.
      const int64_t step = origin + min(first + i, args.steps - 1);
      steps[i] = load_step<kFormat>(static_cast<const uint4*>(weight.data) + step * kStride + lane_index());
      if constexpr (kFormat == Format::int8_groups || kFormat == Format::mxfp4) {
        const uint16_t* scales = weight.group_scales + step * kTileRows + lane_index() / 4;
        steps[i].upper_scale = __ldg(scales), steps[i].lower_scale = __ldg(scales + 8);
      }
      inputs[i] = reader.read(i, first + i < args.steps);
    }
    pin_loads();
#pragma unroll
    for (int i = 0; i < kDepth; ++i) product.add(args.codebook, steps[i], inputs[i]);
    reader.skip(kDepth);
  }
  return product.result();
}

template <Format kFormat>
__global__ void __launch_bounds__(kExpertWarps* kWarp)
    multiply_experts(const __grid_constant__ ExpertArgs args, Context context) {
  constexpr int kTokens = slots_at_once(kFormat);
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const ExpertMatmul& op = args.op;
  const Matmul& product = op.product;
  const ExpertGroup group = op.routing.groups[blockIdx.y];
  const int own_tile = blockIdx.x * kExpertWarps + warp_index();
  if (!group.count || own_tile >= op.tiles_per_expert()) return;

  const int tile = group.expert * op.tiles_per_expert() + own_tile, tile_bytes = args.steps * step_bytes(kFormat);
  prefetch_range(static_cast<const char*>(product.weight.data) + int64_t{tile} * tile_bytes, tile_bytes);
  if constexpr (kFormat == Format::mxfp4) {
    const int tile_scales = args.steps * kTileRows;
    prefetch_range(product.weight.group_scales + int64_t{tile} * tile_scales, tile_scales * sizeof(uint16_t));
  }
  const RowPair scales = read_pair(product.weight.scales, tile);
#pragma unroll 1
  for (int done = 0; done < group.count; done += kTokens) {
    const int32_t* slots = op.routing.slots + group.begin + done;
    const int count = min(kTokens, group.count - done);
    const auto sums = multiply_steps<kFormat>(args, tile, own_input<kFormat>(op, slots, count));
    const auto find = [&](int i) { return Token{product.x.scales[op.input_of(slots[i])], product.out[slots[i]]}; };
    write_tile(product, own_tile, sums, scales, count, find, {tile - own_tile, op.clamp});
  }
}

namespace {

auto choose_kernel(Format format) {
  switch (format) {
    case Format::codebook4: return multiply_experts<Format::codebook4>;
    case Format::codebook5: return multiply_experts<Format::codebook5>;
    case Format::trellis4: return multiply_experts<Format::trellis4>;
    case Format::trellis3: return multiply_experts<Format::trellis3>;
    case Format::int8: return multiply_experts<Format::int8>;
    case Format::int8_groups: return multiply_experts<Format::int8_groups>;
    case Format::bf16: return multiply_experts<Format::bf16>;
    case Format::mxfp4: return multiply_experts<Format::mxfp4>;
  }
  throw std::invalid_argument("the weight's format is unknown");
}

}  // namespace

void plan_expert_matmul(Plan& plan, const ExpertMatmul& op) {
  const Matrix& weight = op.product.weight;
  require_aligned(weight.data, "the weight");
  require_aligned(op.product.x.values, "the activations");
  if (weight.format == Format::mxfp4) require_aligned(weight.group_scales, "the weight's scales");
  const Shape shape{dim3(ceil_div(op.tiles_per_expert(), kExpertWarps), op.routing.group_count), kExpertWarps * kWarp,
                    0};
  const ExpertArgs args{op, Codebook(weight.codebook), steps_per_tile(weight)};
  add_launch(plan, "multiply_experts", choose_kernel(weight.format), shape, args);
}

}  // namespace orbitquant::gpu
