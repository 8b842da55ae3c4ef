// How a kernel joins a plan, and what every kernel can assume of its launch.
//
// A kernel takes (arguments, Context) and follows one order: a KernelScope, reads of rows
// and of data that no kernel writes, wait_for_previous_kernel(), everything else. Every thread waits,
// even one with nothing to do, because completion is only passed on link by link. Nothing that a
// kernel writes may be read through __restrict__ or __ldg: such a load can move ahead of the wait.
#pragma once

#include <stdexcept>

#include "common/platform.cuh"
#include "common/program.h"

namespace orbitquant::gpu {

constexpr int kWarp = 32;
constexpr int kSharedLimit = 99 * 1024;  // Per block on sm_86, sm_89 and sm_120; the others have more.

struct Shape {
  dim3 grid;
  int threads;
  size_t shared_bytes;
};

template <typename Args>
void add_launch(Plan& plan, const std::string& name, void (*kernel)(Args, Context), Shape shape, const Args& args) {
  if (shape.shared_bytes > kSharedLimit) throw std::logic_error(name + " needs more shared memory than some GPUs have");
  const bool can_overlap = platform::prepare(kernel, kSharedLimit);
  const auto start = [=](Context context, uintptr_t stream, bool overlap) {
    platform::launch(kernel, shape.grid, shape.threads, shape.shared_bytes, stream, overlap && can_overlap, args,
                     context);
  };
  plan.launches.push_back({name, int(shape.grid.x * shape.grid.y * shape.grid.z), shape.shared_bytes, start});
}

// A misaligned load would end the whole CUDA context, so it is refused while planning.
inline void require_aligned(const void* pointer, const std::string& name) {
  if (reinterpret_cast<uintptr_t>(pointer) % 16) throw std::invalid_argument(name + " must be 16-byte aligned");
}

template <typename Layout>
__device__ Layout& shared() {
  static_assert(sizeof(Layout) <= kSharedLimit && alignof(Layout) <= 16);
  return *static_cast<Layout*>(platform::shared_memory());
}

__device__ inline int thread_index() { return threadIdx.x; }
__device__ inline int lane_index() { return threadIdx.x % kWarp; }
__device__ inline int warp_index() { return threadIdx.x / kWarp; }

}  // namespace orbitquant::gpu
