// One row, held by one block while it is permuted and rotated.
#pragma once

#include "common/collectives.cuh"
#include "common/numbers.cuh"
#include "common/tiles.cuh"

namespace orbitquant::gpu {

// Of every block that works on a row, the GEMV's included: the same threads add in the same order.
constexpr int kRowThreads = 512;

// Calls use(j, load(j)) for this thread's share of a row, with four loads in flight.
template <typename Load, typename Use>
__device__ void for_each_in_row(int width, Load load, Use use) {
  for_each_loaded<4>(thread_index(), kRowThreads, width, load, use);
}

// A row of float32 elements, padded with zeros to whole tiles. A quad is four consecutive elements.
class RowBuffer {
 public:
  ORBITQUANT_SHARED static int bytes(int width) { return padded_columns(width) * (sizeof(float) + sizeof(uint16_t)); }

  __device__ RowBuffer(void* memory, int width) : values_(static_cast<float*>(memory)), width_(width) {}

  // Where element j lies. Quads are swapped so that no pass of rotate() has a bank conflict.
  // Linear over XOR: place(a ^ b) is place(a) ^ place(b).
  __device__ static int place(int j) { return j ^ (j >> 3 & 12); }
  __device__ float& operator[](int j) const { return values_[place(j)]; }
  __device__ float4& quad(int index) const { return *reinterpret_cast<float4*>(&(*this)[4 * index]); }
  __device__ int quads() const { return padded_columns(width_) / 4; }

  // The place of the j for which order[j] is this channel.
  __device__ uint16_t& destination(int channel) const {
    return reinterpret_cast<uint16_t*>(values_ + padded_columns(width_))[channel];
  }

  // Multiplies the elements that channels 4 * index to 4 * index + 3 go to.
  __device__ void scale_destinations(int index, float4 factors) const {
    const uint2 places = *reinterpret_cast<const uint2*>(&destination(4 * index));
    float &a = values_[places.x & 0xFFFF], &b = values_[places.x >> 16];
    float &c = values_[places.y & 0xFFFF], &d = values_[places.y >> 16];
    const float4 scaled{a * factors.x, b * factors.y, c * factors.z, d * factors.w};
    a = scaled.x, b = scaled.y, c = scaled.z, d = scaled.w;
  }

  __device__ void scale_quad(int index, float4 factors) const {
    const auto [a, b, c, d] = quad(index);
    quad(index) = {a * factors.x, b * factors.y, c * factors.z, d * factors.w};
  }

  // Butterflies at strides 1, 2, 4, ... below `block`, in registers: five strides in the first pass and
  // four in each later one, so a block of 8192 takes three. Begins and ends with a barrier. Returns the
  // largest magnitude_bits() among this thread's results.
  __device__ uint32_t rotate(int block) const {
    __syncthreads();
    uint32_t peak = first_pass(block);
    later_passes<2 * kHeld>(block, peak);
    __syncthreads();
    return peak;
  }

 private:
  static constexpr int kHeld = 16;  // Elements in a thread's registers.

  template <int kCount>
  __device__ static void butterflies(float (&held)[kCount], int block) {
#pragma unroll
    for (int distance = 1; distance < kCount; distance *= 2) {
      if (distance >= block) return;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i & distance) continue;
        const float a = held[i], b = held[i + distance];
        held[i] = a + b, held[i + distance] = a - b;
      }
    }
  }

  template <int kCount>
  __device__ static uint32_t raise_peak(uint32_t peak, const float (&held)[kCount]) {
#pragma unroll
    for (const float value : held) peak = max(peak, magnitude_bits(value));
    return peak;
  }

  // A thread holds 16 consecutive elements, and gets the partners at stride 16 from its neighbour.
  __device__ uint32_t first_pass(int block) const {
    const int groups = padded_columns(width_) / kHeld;
    uint32_t peak = 0;
#pragma unroll 1
    for (int group = thread_index(); group - lane_index() < groups; group += kRowThreads) {
      float held[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; i += 4) {
        const auto [a, b, c, d] = group < groups ? quad(4 * group + i / 4) : float4{};
        held[i] = a, held[i + 1] = b, held[i + 2] = c, held[i + 3] = d;
      }
      butterflies(held, block);
      if (block > kHeld) {
        const float sign = group % 2 ? -1 : 1;
#pragma unroll
        for (float& value : held) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, 1));
      }
      if (block <= 2 * kHeld) peak = raise_peak(peak, held);
#pragma unroll
      for (int i = 0; i < kHeld; i += 4) {
        if (group < groups) quad(4 * group + i / 4) = {held[i], held[i + 1], held[i + 2], held[i + 3]};
      }
    }
    return peak;
  }

  // The stride is a constant, so that a thread's 16 addresses are four registers and fixed offsets.
  template <int kStride>
  __device__ void later_passes(int block, uint32_t& peak) const {
    if constexpr (kStride < kMaxWidth) {
      if (block <= kStride) return;
      __syncthreads();
      if (block == 2 * kStride) peak = pass<kStride, 2>();
      else if (block == 4 * kStride || 4 * kStride == kMaxWidth) peak = pass<kStride, 4>();
      else if (block == 8 * kStride) peak = pass<kStride, 8>();
      else peak = pass<kStride, kHeld>();
      later_passes<kHeld * kStride>(block, peak);
    }
  }

  // A thread holds kRadix elements that lie kStride apart.
  template <int kStride, int kRadix>
  __device__ uint32_t pass() const {
    uint32_t peak = 0;
#pragma unroll 1
    for (int group = thread_index(); group < width_ / kRadix; group += kRowThreads) {
      const int offset = group & (kStride - 1), first = place((group - offset) * kRadix + offset);
      const auto element = [&](int i) -> float& { return values_[(first ^ (place(i * kStride) & 12)) + i * kStride]; };
      float held[kRadix];
#pragma unroll
      for (int i = 0; i < kRadix; ++i) held[i] = element(i);
      butterflies(held, kRadix);
      peak = raise_peak(peak, held);
#pragma unroll
      for (int i = 0; i < kRadix; ++i) element(i) = held[i];
    }
    return peak;
  }

  float* values_;
  int width_;
};

// A kernel whose blocks take rows in turn keeps each in shared memory, behind this struct, or in
// scratch memory if the row is too wide for that.
struct alignas(16) RowShared {
  BlockReducer reducer;

  ORBITQUANT_SHARED static bool holds(int width) { return sizeof(RowShared) + RowBuffer::bytes(width) <= kSharedLimit; }

  // Each place has a kernel of its own, so that the usual one has shared memory's instructions and short addresses.
  template <bool kInScratch>
  __device__ RowBuffer buffer(int width, const Context& context) {
    if constexpr (!kInScratch) return RowBuffer(this + 1, width);
    wait_for_previous_kernel();  // It may still be using the scratch memory.
    return RowBuffer(static_cast<char*>(context.work) + size_t{blockIdx.x} * RowBuffer::bytes(width), width);
  }
};

inline Shape plan_row_blocks(Plan& plan, int rows, int width) {
  if (RowShared::holds(width)) return {dim3(rows), kRowThreads, sizeof(RowShared) + RowBuffer::bytes(width)};
  const int blocks = std::min(rows, plan.device.multiprocessors);
  plan.reserve_work(size_t(blocks) * RowBuffer::bytes(width));
  return {dim3(blocks), kRowThreads, sizeof(RowShared)};
}

}  // namespace orbitquant::gpu
