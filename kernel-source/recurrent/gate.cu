// Gate: a thread for each element.
#include "common/activations.cuh"
#include "common/collectives.cuh"

namespace orbitquant::gpu {

constexpr int kGateThreads = 256;

__global__ void __launch_bounds__(kGateThreads) gate(const __grid_constant__ Gate op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const int row = blockIdx.x, column = blockIdx.y * kGateThreads + thread_index();
  if (column >= op.out.columns) return;
  const float x = op.x[row][column], opening = op.gates[row][column / op.columns_per_gate()];
  op.out[row][column] = x * (op.silu ? opening * sigmoid(opening) : sigmoid(opening));
}

void plan_gate(Plan& plan, const Gate& op) {
  add_launch(plan, "gate", gate, {dim3(op.out.rows, ceil_div(op.out.columns, kGateThreads)), kGateThreads, 0}, op);
}

}  // namespace orbitquant::gpu
