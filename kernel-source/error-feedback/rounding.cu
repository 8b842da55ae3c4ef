// FeedbackRounding, in three launches: rotate the rows, round them with every choice of scale, and restore each row
// from its best choice. In between, `weights` holds the rotated rows and `scales` their norms.
#include "error-feedback/panels.cuh"
#include "rms-quant/row_buffer.cuh"

namespace orbitquant::gpu {

constexpr int kRoundingBlocksPerMultiprocessor = 2;  // One computes while the other waits for memory (estimate).

struct FeedbackArgs {
  FeedbackRounding op;
  int groups;
  int parts;  // Of a row, which are rounded independently: its groups, or with a trellis the whole.
  size_t losses_offset, codes_offset;  // In scratch memory, behind what the blocks keep for themselves.

  __device__ float& loss(const Context& context, int choice, int part, int row) const {
    float* losses = reinterpret_cast<float*>(static_cast<char*>(context.work) + losses_offset);
    return losses[(int64_t{choice} * parts + part) * op.weights.rows + row];
  }

  // The first choice's codes go straight to their final place.
  __device__ uint8_t* codes(const Context& context, int choice, int row) const {
    if (choice == 0) return op.codes + int64_t{row} * op.weights.columns;
    const int64_t index = int64_t{choice - 1} * op.weights.rows + row;
    return static_cast<uint8_t*>(context.work) + codes_offset + index * op.weights.columns;
  }

  __device__ float scale(int choice, int row) const { return from_bf16(to_bf16(op.scales[row] * op.choices[choice])); }
};

ORBITQUANT_SHARED int errors_of_a_block(const FeedbackRounding& op) {
  return (op.factors.columns + kDecisionDelay) * kWarp;
}

__device__ inline void clear_padding(RowBuffer z, int width) {
  if (width + thread_index() < padded_columns(width)) z[width + thread_index()] = 0;
}

template <bool kInScratch>
__global__ void __launch_bounds__(kRowThreads, 1)
    rotate_weights(const __grid_constant__ FeedbackRounding op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const int width = op.weights.columns;
  auto& block = shared<RowShared>();
  const RowBuffer z = block.buffer<kInScratch>(width, context);
  for (int row = blockIdx.x; row < op.weights.rows; row += gridDim.x) {
    float* weights = op.weights[row];
    struct Element {
      int place;
      float weight, multiplier;
    };
    const auto load = [&](int k) { return Element{op.places[k], weights[k], op.multiplier[k]}; };
    for_each_in_row(width, load, [&](int, Element element) { z[element.place] = element.weight * element.multiplier; });
    clear_padding(z, width);
    z.rotate(op.block);
    float squares = 0;
    for (int j = thread_index(); j < width; j += kRowThreads) {
      const float value = z[j];
      weights[j] = value;
      squares = fmaf(value, value, squares);
    }
    squares = block.reducer.reduce(squares, Add{});
    if (thread_index() == 0) op.scales[row] = sqrtf(squares);
  }
}

// Parts are independent, as rows and choices are. Blocks that run together share a group, whose factors stay in L2.
// A trellis's paths take the registers of two blocks.
template <bool kTrellis>
__global__ void __launch_bounds__(kPanelThreads, kTrellis ? 1 : kRoundingBlocksPerMultiprocessor)
    round_groups(const __grid_constant__ FeedbackArgs args, Context context) {
  using Rounder = GroupRounder<kTrellis>;
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const FeedbackRounding& op = args.op;
  auto& block = shared<PanelShared>();
  if constexpr (kTrellis) {
    if (thread_index() < kTrellisSubsets) block.subsets.fill(op, thread_index());
  } else {
    static_assert(kMaxCentroids <= kPanelThreads);
    if (thread_index() < op.centroid_count) block.centroids[thread_index()] = op.centroids[thread_index()];
    if (thread_index() < op.centroid_count - 1) block.boundaries[thread_index()] = op.boundaries[thread_index()];
  }

  float* errors = static_cast<float*>(context.work) + int64_t{blockIdx.x} * errors_of_a_block(op);
  const int row_tiles = ceil_div(op.weights.rows, kWarp);
  for (int item = blockIdx.x; item < row_tiles * op.choice_count * args.parts; item += gridDim.x) {
    const int choice = item / row_tiles % op.choice_count;
    const int part = item / row_tiles / op.choice_count;
    const int own_row = item % row_tiles * kWarp + lane_index();
    const int row = min(own_row, op.weights.rows - 1);
    uint8_t* codes = own_row == row ? args.codes(context, choice, row) : nullptr;
    float loss = 0;
#pragma unroll 1
    for (int group = part; group < args.groups; group += args.parts) {
      loss += Rounder(op, group, block, errors)({op.weights[row], args.scale(choice, row), codes});
    }
    if (codes && warp_index() == 0) args.loss(context, choice, part, row) = loss;
  }
}

// The first of those with the least loss.
__device__ inline int best_choice(const FeedbackArgs& args, int row, const Context& context) {
  int best = 0;
  float least = INFINITY;
  for (int choice = 0; choice < args.op.choice_count; ++choice) {
    float loss = 0;
    for (int part = 0; part < args.parts; ++part) loss += args.loss(context, choice, part, row);
    if (loss < least) {
      best = choice;
      least = loss;
    }
  }
  return best;
}

template <bool kInScratch>
__global__ void __launch_bounds__(kRowThreads, 1)
    restore_weights(const __grid_constant__ FeedbackArgs args, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const FeedbackRounding& op = args.op;
  const int width = op.weights.columns;
  const RowBuffer z = shared<RowShared>().buffer<kInScratch>(width, context);
  for (int row = blockIdx.x; row < op.weights.rows; row += gridDim.x) {
    const int choice = best_choice(args, row, context);
    const float scale = args.scale(choice, row);
    const uint8_t* chosen = args.codes(context, choice, row);
    uint8_t* codes = args.codes(context, 0, row);
    struct Code {
      uint8_t own, shift;
    };
    const auto load_code = [&](int j) {
      return Code{chosen[j], op.subsets && j >= kTrellisLag ? chosen[j - kTrellisLag] : uint8_t{0}};
    };
    for_each_in_row(width, load_code, [&](int j, Code code) {
      if (choice != 0) codes[j] = code.own;
      z[j] = (op.centroids[code.own] + code.shift) * scale;
    });
    clear_padding(z, width);
    z.rotate(op.block);
    if (thread_index() == 0) op.scales[row] = scale;  // Every thread has read the norm by now.
    const auto load_weight = [&](int k) { return z[op.places[k]] * op.inverse[k]; };
    for_each_in_row(width, load_weight, [&](int k, float weight) { op.weights[row][k] = weight; });
    __syncthreads();  // The block's next row goes into the same buffer.
  }
}

void plan_feedback_rounding(Plan& plan, const FeedbackRounding& op) {
  const int rows = op.weights.rows;
  const int width = op.weights.columns;
  if (width > kMaxWidth || op.centroid_count > kMaxCentroids || op.centroid_count & (op.centroid_count - 1)) {
    throw std::invalid_argument("error feedback takes up to 32768 columns, and a power of two of centroids up to 256");
  }
  const int groups = ceil_div(width, op.factors.columns);
  const int parts = op.subsets ? 1 : groups;
  const int items = ceil_div(rows, kWarp) * op.choice_count * parts;
  const int blocks = std::min(items, plan.device.multiprocessors * kRoundingBlocksPerMultiprocessor);
  const Shape by_rows = plan_row_blocks(plan, rows, width);

  // The launches take turns with the start of the scratch memory, for their row buffers and errors.
  const bool in_shared = RowShared::holds(width);
  const size_t buffer_bytes = in_shared ? 0 : size_t{by_rows.grid.x} * RowBuffer::bytes(width);
  const size_t losses_offset = std::max(buffer_bytes, sizeof(float) * blocks * errors_of_a_block(op));
  const size_t codes_offset = losses_offset + sizeof(float) * op.choice_count * parts * rows;
  plan.reserve_work(codes_offset + size_t(op.choice_count - 1) * rows * width);

  const FeedbackArgs args{op, groups, parts, losses_offset, codes_offset};
  add_launch(plan, "rotate_weights", in_shared ? rotate_weights<false> : rotate_weights<true>, by_rows, op);
  const Shape by_items{dim3(blocks), kPanelThreads, sizeof(PanelShared)};
  add_launch(plan, "round_groups", op.subsets ? round_groups<true> : round_groups<false>, by_items, args);
  add_launch(plan, "restore_weights", in_shared ? restore_weights<false> : restore_weights<true>, by_rows, args);
}

}  // namespace orbitquant::gpu
