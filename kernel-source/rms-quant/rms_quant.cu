// RmsQuant as a launch of its own, for several rows, or a wider one than a GEMV should repeat per block.
#include "rms-quant/rms_quant.cuh"

namespace orbitquant::gpu {

__global__ void __launch_bounds__(kRowThreads, 2) rms_quant(const __grid_constant__ RmsQuant op, Scratch scratch) {
  release_next_kernel();
  auto& block = shared<RowShared>();
  block.with_buffer(op.out.columns, scratch, [&](RowBuffer z) {
    const RowQuantizer<true> quantize(op, z, block.reducer);
    for (int row = blockIdx.x; row < op.out.rows; row += gridDim.x) {
      const float scale = quantize(row, static_cast<char*>(op.out.values) + int64_t{row} * quantized_row_bytes(op));
      if (thread_index() == 0) op.out.scales[row] = scale;
    }
  });
}

void plan_rms_quant(Plan& plan, const RmsQuant& op) {
  require_aligned(op.out.values, "the activations");
  add_launch(plan, "rms_quant", rms_quant, plan_row_blocks(plan, op.out.rows, op.out.columns), op);
}

}  // namespace orbitquant::gpu
