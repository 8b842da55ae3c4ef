// One row, held by one block while it is permuted and rotated.
#pragma once

#include "common/collectives.cuh"
#include "common/ptx.cuh"

namespace orbitquant::gpu {

// Of every block that works on a row, the GEMV's included: the same threads add in the same order.
constexpr int kRowThreads = 512;

class RowBuffer {
 public:
  ORBITQUANT_SHARED static int bytes(int width) { return round_up(width, kWarp) * (sizeof(float) + sizeof(uint16_t)); }

  __device__ RowBuffer(void* memory, int width) : values_(static_cast<float*>(memory)), width_(width) {}

  // The swizzle keeps a warp on 32 different banks in every pass of rotate().
  __device__ float& operator[](int j) const { return values_[j ^ (j >> 3 & 31)]; }

  // The j for which order[j] is this channel.
  __device__ uint16_t& destination(int channel) const {
    return reinterpret_cast<uint16_t*>(values_ + round_up(width_, kWarp))[channel];
  }

  // Butterflies at strides 1, 2, 4, ... below `block`, up to three strides to a pass.
  // Begins and ends with a barrier.
  __device__ void rotate(int block) const {
    __syncthreads();
    for (int stride = 1; stride < block; stride *= 8) {
      if (block >= 8 * stride) pass<8>(stride);
      else if (block == 4 * stride) pass<4>(stride);
      else pass<2>(stride);
      __syncthreads();
    }
  }

 private:
  template <int kRadix>
  __device__ void pass(int stride) const {
    for (int group = thread_index(); group < width_ / kRadix; group += kRowThreads) {
      const int offset = group & (stride - 1), first = (group - offset) * kRadix + offset;
      float held[kRadix];
#pragma unroll
      for (int i = 0; i < kRadix; ++i) held[i] = (*this)[first + i * stride];
#pragma unroll
      for (int distance = 1; distance < kRadix; distance *= 2) {
#pragma unroll
        for (int i = 0; i < kRadix; ++i) {
          if (i & distance) continue;
          const float a = held[i], b = held[i + distance];
          held[i] = a + b, held[i + distance] = a - b;
        }
      }
#pragma unroll
      for (int i = 0; i < kRadix; ++i) (*this)[first + i * stride] = held[i];
    }
  }

  float* values_;
  int width_;
};

// A kernel whose blocks take rows in turn keeps each in shared memory, behind this struct, or in
// scratch memory if the row is too wide for that.
struct alignas(16) RowShared {
  BlockReducer reducer;

  ORBITQUANT_SHARED static bool holds(int width) { return sizeof(RowShared) + RowBuffer::bytes(width) <= kSharedLimit; }

  __device__ RowBuffer claim_buffer(int width, Scratch scratch) {
    if (holds(width)) return RowBuffer(this + 1, width);
    wait_for_previous_kernel();  // It may still be using the scratch memory.
    return RowBuffer(static_cast<char*>(scratch.work) + size_t{blockIdx.x} * RowBuffer::bytes(width), width);
  }
};

inline Shape plan_row_blocks(Plan& plan, int rows, int width) {
  if (RowShared::holds(width)) return {dim3(rows), kRowThreads, sizeof(RowShared) + RowBuffer::bytes(width)};
  const int blocks = std::min(rows, plan.device.multiprocessors);
  plan.reserve_work(size_t(blocks) * RowBuffer::bytes(width));
  return {dim3(blocks), kRowThreads, sizeof(RowShared)};
}

}  // namespace orbitquant::gpu
