// KvAppend as a launch of its own: a warp for each row's every query, key and value head.
#include "int8-kv/append.cuh"

namespace orbitquant::gpu {

constexpr int kAppendWarps = 4;

__global__ void __launch_bounds__(kAppendWarps* kWarp) kv_append(const __grid_constant__ KvAppend op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const int row = blockIdx.x, head = blockIdx.y * kAppendWarps + warp_index(), size = op.cache.head_size;
  const int cache_job = head - op.queries.columns / size;
  if (cache_job < 0) {
    float* out = op.queries[row] + head * size;
    for_each_element(HeadVector::query(op, row, head), size, [&](int j, float element) { out[j] = element; });
  } else if (cache_job < 2 * op.cache.heads && op.stores() && op.rows[row].active) {
    append_head(op, row, cache_job / 2, cache_job % 2, op.cache.is_indexed);
  }
}

void plan_kv_append(Plan& plan, const KvAppend& op) {
  require_supported(op.cache);
  const int heads = op.queries.columns / op.cache.head_size + 2 * op.cache.heads;
  const dim3 grid(op.qkv.rows, ceil_div(heads, kAppendWarps));
  add_launch(plan, "kv_append", kv_append, {grid, kAppendWarps * kWarp, 0}, op);
}

}  // namespace orbitquant::gpu
