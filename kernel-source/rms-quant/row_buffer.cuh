// One row, held by one block while it is permuted and rotated.
#pragma once

#include "common/collectives.cuh"
#include "common/ptx.cuh"
#include "common/tiles.cuh"

namespace orbitquant::gpu {

// Of every block that works on a row, the GEMV's included: the same threads add in the same order.
constexpr int kRowThreads = 512;

// Element j lies at place(j), which keeps a warp on 32 different banks in every pass of rotate().
class RowBuffer {
 public:
  ORBITQUANT_SHARED static int bytes(int width) { return padded_columns(width) * (sizeof(float) + sizeof(uint16_t)); }

  __device__ RowBuffer(void* memory, int width) : values_(static_cast<float*>(memory)), width_(width) {}

  // Linear over XOR: place(a ^ b) is place(a) ^ place(b).
  __device__ static int place(int j) { return j ^ (j >> 3 & 31); }
  __device__ float& operator[](int j) const { return values_[place(j)]; }

  // Elements 4 * quad to 4 * quad + 3 in one read. They come shuffled: the i-th is element i ^ twist(quad).
  __device__ float4 read_quad(int quad) const { return reinterpret_cast<const float4*>(values_)[place(4 * quad) / 4]; }
  __device__ static int twist(int quad) { return place(4 * quad) % 4; }

  // The place of the j for which order[j] is this channel.
  __device__ uint16_t& destination(int channel) const {
    return reinterpret_cast<uint16_t*>(values_ + padded_columns(width_))[channel];
  }

  // Multiplies the elements that channels 4 * quad to 4 * quad + 3 go to.
  __device__ void scale_channels(int quad, float4 factors) const {
    const uint2 places = *reinterpret_cast<const uint2*>(&destination(4 * quad));
    float &a = values_[places.x & 0xFFFF], &b = values_[places.x >> 16];
    float &c = values_[places.y & 0xFFFF], &d = values_[places.y >> 16];
    const float4 scaled{a * factors.x, b * factors.y, c * factors.z, d * factors.w};
    a = scaled.x, b = scaled.y, c = scaled.z, d = scaled.w;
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
#pragma unroll 1
    for (int group = thread_index(); group < width_ / kRadix; group += kRowThreads) {
      const int offset = group & (stride - 1), first = place((group - offset) * kRadix + offset);
      const auto element = [&](int i) -> float& {
        return values_[first ^ place((i & 1) * stride) ^ place((i & 2) * stride) ^ place((i & 4) * stride)];
      };
      float held[kRadix];
#pragma unroll
      for (int i = 0; i < kRadix; ++i) held[i] = element(i);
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
      for (int i = 0; i < kRadix; ++i) element(i) = held[i];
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

  // Each branch compiles its own copy of `use`, so that the usual one has shared memory's own instructions.
  template <typename Use>
  __device__ void with_buffer(int width, Scratch scratch, Use use) {
    if (holds(width)) return use(RowBuffer(this + 1, width));
    wait_for_previous_kernel();  // It may still be using the scratch memory.
    use(RowBuffer(static_cast<char*>(scratch.work) + size_t{blockIdx.x} * RowBuffer::bytes(width), width));
  }
};

inline Shape plan_row_blocks(Plan& plan, int rows, int width) {
  if (RowShared::holds(width)) return {dim3(rows), kRowThreads, sizeof(RowShared) + RowBuffer::bytes(width)};
  const int blocks = std::min(rows, plan.device.multiprocessors);
  plan.reserve_work(size_t(blocks) * RowBuffer::bytes(width));
  return {dim3(blocks), kRowThreads, sizeof(RowShared)};
}

}  // namespace orbitquant::gpu
