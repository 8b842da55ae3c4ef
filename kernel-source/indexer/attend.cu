// Plans attention over chosen blocks. No two rows read the same positions, so a prompt runs on a step's kernels.
#include "indexer/slices.cuh"

namespace orbitquant::gpu {

void plan_gathered_attention(Plan& plan, const Attention& op) {
  for (int first = 0; first < op.queries.rows; first += kRowsPerLaunch) {
    Attention slice = op;
    slice.is_prompt = false;
    slice.rows += first;
    slice.chosen = op.chosen_by(first);
    slice.queries = slice_from(op.queries, first);
    slice.out = slice_from(op.out, first);
    if (op.cache.key_scales) plan_ordered_attention(plan, slice, nullptr);
    else plan_bf16_attention(plan, slice, nullptr);
  }
}

}  // namespace orbitquant::gpu
