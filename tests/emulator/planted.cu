// A small kernel with faults that can be switched on, to show that the emulator finds them.
#include "common/collectives.cuh"
#include "common/ptx.cuh"

namespace orbitquant::gpu {

enum class Fault { none, missing_barrier, read_past_end, divergent_shuffle, read_before_wait, no_wait, misaligned };

constexpr int kReversed = 128;

struct Reversal {
  const int32_t* source;
  int32_t* target;
  Fault fault;
};

__global__ void reverse(Reversal op, Context context) {
  const KernelScope scope(context);
  auto& staged = shared<int32_t[kReversed]>();
  const int i = thread_index();
  const int32_t too_early = op.fault == Fault::read_before_wait ? op.source[i] : 0;
  if (op.fault != Fault::no_wait) wait_for_previous_kernel();
  staged[i] = op.fault == Fault::read_before_wait ? too_early : op.source[i];
  if (op.fault == Fault::read_past_end) {
    [[maybe_unused]] volatile int32_t unused = op.source[i + 1];
  }
  if (op.fault == Fault::misaligned) load_streaming(reinterpret_cast<const uint4*>(op.source + 1));
  if (op.fault == Fault::divergent_shuffle && i % 2) __shfl_xor_sync(kAllLanes, i, 2);
  if (op.fault != Fault::missing_barrier) __syncthreads();
  op.target[i] = staged[kReversed - 1 - i];
}

// Reverses 128 numbers into `middle`, and from there, with the fault, into `target`.
extern "C" [[gnu::visibility("default")]] void reverse_twice(const int32_t* source, int32_t* middle, int32_t* target,
                                                             Fault fault) {
  for (const Reversal op : {Reversal{source, middle, Fault::none}, Reversal{middle, target, fault}}) {
    platform::launch(reverse, dim3(1), kReversed, sizeof(int32_t) * kReversed, 0, true, op, Context{});
  }
}

}  // namespace orbitquant::gpu
