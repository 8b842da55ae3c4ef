// The ops of hyper-connections. Inject and Recall have a block for each stream of each row, and Merge a thread for each
// element. A thread reads back only what it has itself written.
#include "common/activations.cuh"
#include "rms-quant/norms.cuh"

namespace orbitquant::gpu {

struct ElementPair {
  float first, second;
};

// The block's sum of a[i] * b[i].
__device__ inline float dot_of_block(const float* a, const float* b, int width, BlockReducer& reducer) {
  float sum = 0;
  const auto load = [&](int i) { return ElementPair{a[i], b[i]}; };
  for_each_in_row(width, load, [&](int, ElementPair pair) { sum = fmaf(pair.first, pair.second, sum); });
  return reducer.reduce(sum, Add{});
}

// `out` may be `x`.
__device__ inline void normalize_stream(const float* x, const float* weight, int width, float eps, float* out,
                                        BlockReducer& reducer) {
  const float factor = inverse_deviation(dot_of_block(x, x, width, reducer) / width, eps);
  const auto load = [&](int i) { return ElementPair{x[i], weight[i]}; };
  for_each_in_row(width, load, [&](int i, ElementPair pair) { out[i] = pair.first * factor * pair.second; });
}

__global__ void __launch_bounds__(kRowThreads, 2) inject(const __grid_constant__ Inject op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  BlockReducer& reducer = shared<BlockReducer>();
  const int row = blockIdx.x, index = blockIdx.y;
  const int width = op.width(), first = index * width;
  float* stream = op.streams[row] + first;
  if (op.update.data) {
    const float gate = op.gates.data ? 2 * sigmoid(op.gate_logit(row, index)) : 1;
    const auto load = [&](int i) { return ElementPair{op.update[row][i], op.starts ? 0 : stream[i]}; };
    for_each_in_row(width, load, [&](int i, ElementPair pair) { stream[i] = fmaf(pair.first, gate, pair.second); });
  }
  float* normalized = op.normalized[row] + first;
  normalize_stream(stream, op.weight + first, width, op.eps, normalized, reducer);
  for (int gate = 0; op.gate_weights && gate < op.count; ++gate) {
    const float share = dot_of_block(normalized, op.gate_weights + gate * op.streams.columns + first, width, reducer);
    if (thread_index() == 0) op.next_gates[row][gate * op.count + index] = share;
  }
}

constexpr int kStreamMergeThreads = 128;

__global__ void __launch_bounds__(kStreamMergeThreads)
    merge_streams(const __grid_constant__ Merge op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const int row = blockIdx.x, column = blockIdx.y * kStreamMergeThreads + thread_index();
  if (column >= op.out.columns) return;
  float sum = 0;
  const auto load = [&](int index) {
    const int j = index * op.out.columns + column;
    return ElementPair{op.logits[row][j], op.normalized[row][j]};
  };
  for_each_loaded<4>(0, 1, op.count(), load,
                     [&](int, ElementPair pair) { sum = fmaf(sigmoid(pair.first), pair.second, sum); });
  op.out[row][column] = sum * (1.0f / op.count());
}

__global__ void __launch_bounds__(kRowThreads, 2) recall(const __grid_constant__ Recall op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  BlockReducer& reducer = shared<BlockReducer>();
  const int row = blockIdx.x, width = op.value.columns, first = blockIdx.y * width;
  float* stream = op.streams[row] + first;
  float* out = op.out[row] + first;  // It holds the normalized key for a moment.
  normalize_stream(op.keys[row] + first, op.key_weight + first, width, op.eps, out, reducer);
  const float match = dot_of_block(out, op.queries[row] + first, width, reducer) / sqrtf(float(width));
  const float size = fabsf(match);
  const float root = sqrtf(size < Recall::kLeastMatch ? Recall::kLeastMatch : size);
  const float gate = sigmoid(match == 0 ? 0 : match < 0 ? -root : root);
  const auto load = [&](int i) { return ElementPair{op.value[row][i], stream[i]}; };
  for_each_in_row(width, load, [&](int i, ElementPair pair) {
    out[i] = pair.first * gate;
    stream[i] = pair.second + pair.first * gate;
  });
  normalize_stream(out, op.out_weight + first, width, op.eps, out, reducer);
}

void plan_inject(Plan& plan, const Inject& op) {
  add_launch(plan, "inject", inject, {dim3(op.streams.rows, op.count), kRowThreads, sizeof(BlockReducer)}, op);
}

void plan_merge(Plan& plan, const Merge& op) {
  const dim3 grid(op.out.rows, ceil_div(op.out.columns, kStreamMergeThreads));
  add_launch(plan, "merge_streams", merge_streams, {grid, kStreamMergeThreads, 0}, op);
}

void plan_recall(Plan& plan, const Recall& op) {
  add_launch(plan, "recall", recall, {dim3(op.streams.rows, op.count()), kRowThreads, sizeof(BlockReducer)}, op);
}

}  // namespace orbitquant::gpu
