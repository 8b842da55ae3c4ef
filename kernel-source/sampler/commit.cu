// Commit, with a thread for each row.
#include "common/scope.cuh"

namespace orbitquant::gpu {

__global__ void __launch_bounds__(kWarp) commit(const __grid_constant__ Commit op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  if (thread_index() < op.scoring.logits.rows) op.advance(thread_index());
}

void plan_commit(Plan& plan, const Commit& op) {
  add_launch(plan, "commit", commit, {dim3(1), kWarp, 0}, op);
  plan.launches.back().moves_rows = true;
}

}  // namespace orbitquant::gpu
