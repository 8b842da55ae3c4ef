// Delay: a thread for each element.
#include "common/scope.cuh"

namespace orbitquant::gpu {

constexpr int kDelayThreads = 256;

__global__ void __launch_bounds__(kDelayThreads) delay(const __grid_constant__ Delay op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const int column = blockIdx.y * kDelayThreads + thread_index();
  if (column < op.x.columns) op.pass_on(blockIdx.x, column);
}

void plan_delay(Plan& plan, const Delay& op) {
  if (overlaps(op.x, op.out)) throw std::invalid_argument("a delay cannot write over its input");
  add_launch(plan, "delay", delay, {dim3(op.x.rows, ceil_div(op.x.columns, kDelayThreads)), kDelayThreads, 0}, op);
}

}  // namespace orbitquant::gpu
