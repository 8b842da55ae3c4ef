// Normalize as a launch of its own: a block per row.
#include "rms-quant/norms.cuh"

namespace orbitquant::gpu {

__global__ void __launch_bounds__(kRowThreads, 2) normalize(const __grid_constant__ Normalize op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  normalize_row(op, blockIdx.x, shared<BlockReducer>());
}

void plan_normalize(Plan& plan, const Normalize& op) {
  add_launch(plan, "normalize", normalize, {dim3(op.x.rows), kRowThreads, sizeof(BlockReducer)}, op);
}

}  // namespace orbitquant::gpu
