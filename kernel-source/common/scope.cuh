// What every kernel does at its start and at its end.
#pragma once

#include "common/ptx.cuh"

namespace orbitquant::gpu {

// A kernel's first statement makes one. It releases the next kernel at once if the tuning says so;
// otherwise the dependency wait does. When a program is traced, it records the block's end.
class KernelScope {
 public:
  __device__ explicit KernelScope(const Context& context) : context_(context) {
    if (context.release_before_wait) release_next_kernel();
  }

  __device__ ~KernelScope() {
    if (!context_.trace || thread_index() != 0) return;
    context_.trace[blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)] = {multiprocessor_id(), clock_ns()};
  }

 private:
  const Context& context_;
};

}  // namespace orbitquant::gpu
