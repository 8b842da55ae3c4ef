// Embed: reads a token's row out of the tiled table and undoes its mixing.
#include "common/numbers.cuh"
#include "common/tiles.cuh"
#include "rms-quant/row_buffer.cuh"

namespace orbitquant::gpu {

__device__ inline float read_level(const Matrix& table, int row, int column) {
  if (table.format == Format::int8) return int8_t(*find_byte(table, row, column));
  return from_bf16(*reinterpret_cast<const uint16_t*>(find_byte(table, row, 2 * column)));
}

__device__ inline void embed_row(const Embed& op, Row row, RowBuffer levels, float* out) {
  const int width = op.out.columns;
  if (!row.active) {
    for (int j = thread_index(); j < width; j += kRowThreads) out[j] = 0;
    return;
  }
  const float scale = op.table.scales[row.token] * op.mixing.block_scale;
  for (int j = thread_index(); j < width; j += kRowThreads) levels[j] = read_level(op.table, row.token, j);
  levels.rotate(op.mixing.block);
  for (int j = thread_index(); j < width; j += kRowThreads) {
    const int channel = op.mixing.order[j];
    const float value = levels[j] * scale * op.mixing.multiplier[j];
    out[channel] = op.position_table ? value + op.position_table[int64_t{row.position} * width + channel] : value;
  }
}

__global__ void __launch_bounds__(kRowThreads, 2) embed(const __grid_constant__ Embed op, Scratch scratch) {
  release_next_kernel();
  wait_for_previous_kernel();
  shared<RowShared>().with_buffer(op.out.columns, scratch, [&](RowBuffer levels) {
    for (int row = blockIdx.x; row < op.out.rows; row += gridDim.x) embed_row(op, op.rows[row], levels, op.out[row]);
  });
}

void plan_embed(Plan& plan, const Embed& op) {
  add_launch(plan, "embed", embed, plan_row_blocks(plan, op.out.rows, op.out.columns), op);
}

}  // namespace orbitquant::gpu
