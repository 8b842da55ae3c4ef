// All inline PTX, each instruction beside the C++ model that the emulator runs in its place.
// tests/cuda/test_ptx.py holds both to one oracle.
#pragma once

#include <type_traits>

#include "common/launch.cuh"

#ifdef ORBITQUANT_EMULATED
#include "async_copies.h"
#endif

namespace orbitquant::gpu {

// Lets the next kernel start its blocks (programmatic dependent launch). Publishes nothing.
__device__ inline void release_next_kernel() {
#if !defined(ORBITQUANT_EMULATED) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the previous kernel has ended and its writes are visible, and then releases the next.
// May be called again.
__device__ inline void wait_for_previous_kernel() {
#ifdef ORBITQUANT_EMULATED
  emulator::wait_for_previous_kernel();
#elif __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  release_next_kernel();
}

__device__ inline uint32_t multiprocessor_id() {
#ifdef ORBITQUANT_EMULATED
  return blockIdx.x % platform::multiprocessors();
#else
  uint32_t id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
#endif
}

// A clock that all multiprocessors share. Its ticks are coarse, so only sums of many spans mean much.
__device__ inline int64_t clock_ns() {
#ifdef ORBITQUANT_EMULATED
  return emulator::clock_ns();
#else
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#endif
}

// Keeps the loads that are written above this point from being moved below it. The fence is
// always skipped, since no block is empty, but the compiler must allow for it. An empty asm statement
// does not do this: ptxas never sees it, and moves the last load down.
__device__ inline void pin_loads() {
#ifndef ORBITQUANT_EMULATED
  asm volatile("{ .reg .pred never; setp.eq.u32 never, %0, 0; @never fence.cta; }" ::"r"(blockDim.x) : "memory");
#endif
}

// Reads data that no kernel writes and that is used once, so it takes no room in L1.
// Volatile, so that it stays where it is written: ahead of the dependency wait.
__device__ inline uint4 load_streaming(const uint4* source) {
#ifdef ORBITQUANT_EMULATED
  emulator::require_aligned(source, 16);
  return *source;
#else
  uint4 words;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(__cvta_generic_to_global(source)));
  return words;
#endif
}

__device__ inline uint2 load_streaming(const uint2* source) {
#ifdef ORBITQUANT_EMULATED
  emulator::require_aligned(source, 8);
  return *source;
#else
  uint2 words;
  asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "l"(__cvta_generic_to_global(source)));
  return words;
#endif
}

__device__ inline uint32_t load_streaming(const uint32_t* source) {
#ifdef ORBITQUANT_EMULATED
  emulator::require_aligned(source, 4);
  return *source;
#else
  uint32_t word;
  asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(word) : "l"(__cvta_generic_to_global(source)));
  return word;
#endif
}

// Starts a range on its way into L2, a line for each lane at a time. A whole warp calls it.
// L2 is where all writes meet, so a prefetch cannot make a later read stale.
__device__ inline void prefetch_lines(const void* begin, int bytes) {
  if (bytes <= 0) return;
#ifdef ORBITQUANT_EMULATED
  emulator::require_readable(begin, bytes, 1);
#else
  const uint64_t first = __cvta_generic_to_global(begin);
#pragma unroll 1
  for (int offset = 128 * lane_index() - int(first % 128); offset < bytes; offset += 128 * kWarp) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(first + max(offset, 0)));
  }
#endif
}

// The same, in one instruction where the GPU has it. Address and size are multiples of 16.
__device__ inline void prefetch_range(const void* begin, int bytes) {
#ifdef ORBITQUANT_EMULATED
  if (bytes > 0) emulator::require_readable(begin, bytes, 16);
#elif __CUDA_ARCH__ >= 900
  if (bytes > 0 && lane_index() == 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(begin)), "r"(bytes));
  }
#else
  prefetch_lines(begin, bytes);
#endif
}

// Starts copying 16 bytes from global to shared memory, past L1.
__device__ inline void copy_async(void* target, const void* source) {
#ifdef ORBITQUANT_EMULATED
  emulator::start_copy(target, source);
#else
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(uint32_t(__cvta_generic_to_shared(target))),
               "l"(__cvta_generic_to_global(source))
               : "memory");
#endif
}

// Returns once this thread's own copies have arrived. Other threads see them after a barrier.
__device__ inline void wait_for_copies() {
#ifdef ORBITQUANT_EMULATED
  emulator::finish_copies();
#else
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Unlike fmaxf, it gives NaN if either is.
__device__ inline float max_keeping_nan(float a, float b) {
#ifdef ORBITQUANT_EMULATED
  return a != a || a > b ? a : b;
#else
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
#endif
}

// Nibble i of `selector` makes byte i of the result. Its low three bits pick one of the eight
// source bytes, and its top bit replaces that byte with its sign. __byte_perm would spend an
// instruction on masking the top bits off.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
#ifdef ORBITQUANT_EMULATED
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibble = selector >> 4 * i & 15;
    const uint32_t byte = (uint64_t{high} << 32 | low) >> 8 * (nibble & 7) & 0xFF;
    result |= (nibble & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
#else
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#endif
  return result;
}

// The lowest byte of each, from the first up.
__device__ inline uint32_t pack_low_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return permute_bytes(permute_bytes(a, b, 0x0040), permute_bytes(c, d, 0x0040), 0x5410);
}

// A lane's share of a 16 x 8 product. With g = lane / 4 and t = lane % 4, at[2 * half + i] is
// weight row g + 8 * half times token 2 * t + i.
template <typename Sum>
struct alignas(16) Fragment {
  Sum at[4];
};

// sums += weights [16, 32] times tokens [8, 32] transposed, in INT8, by a whole warp. A lane brings
// eight bytes each of weight rows g and g + 8 and of token g; the four lanes that share g cover the
// 32 columns. The instruction numbers those columns differently, but alike for both operands.
// Weight is int8_t or uint8_t. The tokens are always signed.
template <typename Weight = int8_t>
__device__ void multiply_tile(uint2 upper, uint2 lower, uint2 token, Fragment<int32_t>& sums) {
#ifdef ORBITQUANT_EMULATED
  struct Operands {
    Weight rows[2][8];
    int8_t token[8];
  };
  const uint2 own[] = {upper, lower, token};
  const auto lanes = emulator::gather(std::bit_cast<Operands>(own));
  const int g = lane_index() / 4, t = lane_index() % 4;
  for (int i = 0; i < 4; ++i) {
    for (int part = 0; part < 4; ++part) {
      const Weight* weights = lanes[4 * g + part].rows[i / 2];
      const int8_t* inputs = lanes[4 * (2 * t + i % 2) + part].token;
      for (int k = 0; k < 8; ++k) sums.at[i] += weights[k] * inputs[k];
    }
  }
#else
#define ORBITQUANT_MMA(types)                                                           \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." types                           \
               ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
               : "+r"(sums.at[0]), "+r"(sums.at[1]), "+r"(sums.at[2]), "+r"(sums.at[3]) \
               : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(token.x), "r"(token.y))
  if constexpr (std::is_signed_v<Weight>) ORBITQUANT_MMA("s8.s8");
  else ORBITQUANT_MMA("u8.s8");
#undef ORBITQUANT_MMA
#endif
}

}  // namespace orbitquant::gpu
