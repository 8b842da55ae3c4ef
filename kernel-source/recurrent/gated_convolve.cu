// GatedConvolve: a thread for each channel and each run of rows.
//
// A row's inputs come from x as far as its own launch has them, and otherwise from the state. Only the first run of a
// prompt reaches back to the state, so that run's threads also replace it.
#include "common/activations.cuh"
#include "common/collectives.cuh"

namespace orbitquant::gpu {

constexpr int kGatedConvolveThreads = 128;
constexpr int kLeastRunRows = 16;

ORBITQUANT_SHARED int rows_per_run(const GatedConvolve& op) {
  return op.remembered() > kLeastRunRows ? op.remembered() : kLeastRunRows;
}

// One channel's inputs from a first row on, after those that a state remembers.
class ChannelInputs {
 public:
  __device__ ChannelInputs(const GatedConvolve& op, int channel, int first_row)
      : op_(op), channel_(channel), first_row_(first_row), source_(op.states.source(first_row)) {}

  __device__ void convolve(int row) const {
    float sum = 0;
    for (int tap = 0; tap < op_.tap_count; ++tap) {
      const float weight = op_.taps[tap * op_.x.columns + channel_];
      sum = fmaf(input(row - op_.remembered() + tap * op_.dilation), weight, sum);
    }
    if (op_.silu) sum *= sigmoid(sum);
    if (op_.out_gates.data) sum *= op_.out_gates[row][channel_];
    float& out = op_.out[row][channel_];
    out = op_.accumulate ? out + sum : sum;
  }

  // The oldest input is stored first, so the state that is written may be the one that is read.
  __device__ void store_state_after(int row) const {
    float* after = op_.states.table[op_.states.target(row)] + channel_;
    for (int i = 0; i < op_.remembered(); ++i) after[i * op_.x.columns] = input(row + 1 - op_.remembered() + i);
  }

 private:
  __device__ float input(int row) const {
    if (row >= first_row_) return op_.x[row][channel_] * (op_.in_gates.data ? op_.in_gates[row][channel_] : 1);
    if (source_ == States::kZero) return 0;
    return op_.states.table[source_][(op_.remembered() + row - first_row_) * op_.x.columns + channel_];
  }

  const GatedConvolve& op_;
  const int channel_, first_row_, source_;
};

__global__ void __launch_bounds__(kGatedConvolveThreads)
    gated_convolve(const __grid_constant__ GatedConvolve op, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const int channel = blockIdx.x * kGatedConvolveThreads + thread_index();
  if (channel >= op.x.columns) return;
  if (op.states.is_prompt) {
    const ChannelInputs inputs(op, channel, 0);
    const int first = blockIdx.y * rows_per_run(op);
    for (int row = first; row < min(first + rows_per_run(op), op.x.rows); ++row) inputs.convolve(row);
    if (first == 0) inputs.store_state_after(op.x.rows - 1);
    return;
  }
  for (int row = 0; row < op.x.rows; ++row) {
    if (op.states.rows[row].active) {
      const ChannelInputs inputs(op, channel, row);
      inputs.convolve(row);
      inputs.store_state_after(row);
    } else if (!op.accumulate) {
      op.out[row][channel] = 0;
    }
  }
}

void plan_gated_convolve(Plan& plan, const GatedConvolve& op) {
  if (op.out.data == op.x.data) throw std::invalid_argument("a convolution cannot write over its input");
  const dim3 grid(ceil_div(op.x.columns, kGatedConvolveThreads), ceil_div(op.x.rows, rows_per_run(op)));
  add_launch(plan, "gated_convolve", gated_convolve, {grid, kGatedConvolveThreads, 0}, op);
}

}  // namespace orbitquant::gpu
