// Normalize: a block per row. A thread writes only what it alone reads last, so `out` may be `x`.
#include "rms-quant/norms.cuh"

namespace orbitquant::gpu {

__global__ void __launch_bounds__(kRowThreads, 2) normalize(const __grid_constant__ Normalize op, Scratch) {
  release_next_kernel();
  wait_for_previous_kernel();
  auto& reducer = shared<BlockReducer>();
  const int width = op.x.columns;
  const float* x = op.x[blockIdx.x];
  float* out = op.out[blockIdx.x];

  Standardizer standardize;
  if (op.norm == Norm::layer) {
    standardize = layer_norm(x, width, op.eps, reducer);
  } else if (op.norm == Norm::rms) {
    float squares = 0;
    for (int i = thread_index(); i < width; i += kRowThreads) squares = fmaf(x[i], x[i], squares);
    standardize.factor = inverse_deviation(reducer.reduce(squares, Add{}) / width, op.eps);
  }
  for (int i = thread_index(); i < width; i += kRowThreads) {
    float value = standardize(x[i]) * op.weight[i];
    if (op.bias) value += op.bias[i];
    if (op.accumulate) value += out[i];
    out[i] = value * op.out_scale;
  }
}

void plan_normalize(Plan& plan, const Normalize& op) {
  add_launch(plan, "normalize", normalize, {dim3(op.x.rows), kRowThreads, sizeof(BlockReducer)}, op);
}

}  // namespace orbitquant::gpu
