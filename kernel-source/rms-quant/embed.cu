// Embed: reads a token's row out of the tiled table and undoes its mixing.
#include "common/numbers.cuh"
#include "common/tiles.cuh"
#include "rms-quant/row_buffer.cuh"

namespace orbitquant::gpu {

// Copies a row of the table into `levels`, with zeros up to its padded width.
__device__ inline void read_levels(const Matrix& table, int row, RowBuffer levels) {
  const bool is_int8 = table.format == Format::int8;
  const TiledRow bytes(table, row);
  // Eight bytes of a row lie together.
  const auto load = [&](int run) { return *reinterpret_cast<const uint2*>(bytes.byte(8 * run)); };
  for_each_in_row(is_int8 ? levels.quads() / 2 : levels.quads(), load, [&](int run, uint2 words) {
    if (is_int8) {
      float v[8];
      from_int8(words.x, v), from_int8(words.y, v + 4);
      levels.quad(2 * run) = {v[0], v[1], v[2], v[3]}, levels.quad(2 * run + 1) = {v[4], v[5], v[6], v[7]};
    } else {
      levels.quad(run) = {from_bf16(words.x), from_upper_bf16(words.x), from_bf16(words.y), from_upper_bf16(words.y)};
    }
  });
}

__device__ inline void embed_row(const Embed& op, Row row, RowBuffer levels, float* out) {
  const int width = op.out.columns;
  if (!row.active) {
    for (int j = thread_index(); j < width; j += kRowThreads) out[j] = 0;
    return;
  }
  const float scale = op.table.scales[row.token] * op.mixing.block_scale;
  read_levels(op.table, row.token, levels);
  levels.rotate(op.mixing.block);

  struct Entry {
    int channel;
    float multiplier, position_term;
  };
  const auto load = [&](int j) {
    const int channel = op.mixing.order[j];
    const float term = op.position_table ? op.position_table[int64_t{row.position} * width + channel] : 0;
    return Entry{channel, op.mixing.multiplier[j], term};
  };
  for_each_in_row(width, load, [&](int j, Entry entry) {
    const float value = levels[j] * scale * entry.multiplier;
    out[entry.channel] = op.position_table ? value + entry.position_term : value;
  });
  __syncthreads();  // The block's next row goes into the same buffer.
}

template <bool kInScratch>
__global__ void __launch_bounds__(kRowThreads, kInScratch ? 1 : 2)
    embed(const __grid_constant__ Embed op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const RowBuffer levels = shared<RowShared>().buffer<kInScratch>(op.out.columns, context);
  for (int row = blockIdx.x; row < op.out.rows; row += gridDim.x) embed_row(op, op.rows[row], levels, op.out[row]);
}

void plan_embed(Plan& plan, const Embed& op) {
  require_aligned(op.table.data, "the table");
  const auto kernel = RowShared::holds(op.out.columns) ? embed<false> : embed<true>;
  add_launch(plan, "embed", kernel, plan_row_blocks(plan, op.out.rows, op.out.columns), op);
}

}  // namespace orbitquant::gpu
