// RmsQuant as a launch of its own, for several rows, or a wider one than a GEMV should repeat per block.
// A second kernel includes the Normalize that makes its input.
#include "rms-quant/rms_quant.cuh"

namespace orbitquant::gpu {

__device__ inline void quantize_row(const RmsQuant& op, int row, RowBuffer z, BlockReducer& reducer) {
  void* values = static_cast<char*>(op.out.values) + int64_t{row} * quantized_row_bytes(op);
  const float scale = RowQuantizer<true>(op, z, reducer)(row, values);
  if (thread_index() == 0) op.out.scales[row] = scale;
}

template <bool kInScratch>
__global__ void __launch_bounds__(kRowThreads, kInScratch ? 1 : 2)
    rms_quant(const __grid_constant__ RmsQuant op, Context context) {
  const KernelScope scope(context);
  auto& block = shared<RowShared>();
  const RowBuffer z = block.buffer<kInScratch>(op.out.columns, context);
  for (int row = blockIdx.x; row < op.out.rows; row += gridDim.x) quantize_row(op, row, z, block.reducer);
}

struct NormAndQuant {
  Normalize norm;
  RmsQuant quant;
};

// A block per row. The quantizer's first barrier shows the normalized row to all its threads.
__global__ void __launch_bounds__(kRowThreads, 2)
    norm_and_quant(const __grid_constant__ NormAndQuant ops, Context context) {
  const KernelScope scope(context);
  auto& block = shared<RowShared>();
  const int width = ops.quant.out.columns;
  prefetch_mixing(ops.quant);
  if (warp_index() == 2) prefetch_lines(ops.norm.weight, width * sizeof(float));
  wait_for_previous_kernel();
  normalize_row(ops.norm, blockIdx.x, block.reducer);
  quantize_row(ops.quant, blockIdx.x, RowBuffer(&block + 1, width), block.reducer);
}

bool rms_quant_can_absorb(const Normalize& op) { return RowShared::holds(op.out.columns); }

void plan_rms_quant(Plan& plan, const RmsQuant& op, const Normalize* fused) {
  require_aligned(op.out.values, "the activations");
  const Shape shape = plan_row_blocks(plan, op.out.rows, op.out.columns);
  if (fused) add_launch(plan, "normalize+rms_quant", norm_and_quant, shape, NormAndQuant{*fused, op});
  else add_launch(plan, "rms_quant", RowShared::holds(op.out.columns) ? rms_quant<false> : rms_quant<true>, shape, op);
}

}  // namespace orbitquant::gpu
