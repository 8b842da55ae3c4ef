// Keeps several loads in flight at once, so that a thread waits for memory once for all of them.
//
// Written as a plain loop, such code runs one load at a time: nvcc moves a load down to its use when
// that use is conditional, and never moves one up past a store. tests/cuda/test_compiled.py checks
// the machine code.
#pragma once

#include "common/ptx.cuh"

namespace orbitquant::gpu {

// Calls use(i, load(i)) for i = first, first + stride, ... below `end`, loading kDepth at a time.
// A batch that reaches past the end loads its first index again, so no load needs a branch.
template <int kDepth, typename Load, typename Use>
__device__ void for_each_loaded(int first, int stride, int end, Load load, Use use) {
#pragma unroll 1
  for (; first < end; first += kDepth * stride) {
    decltype(load(0)) loaded[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) loaded[i] = load(first + i * stride < end ? first + i * stride : first);
    pin_loads();
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i * stride < end) use(first + i * stride, loaded[i]);
    }
  }
}

}  // namespace orbitquant::gpu
