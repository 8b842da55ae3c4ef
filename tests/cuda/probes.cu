// Applies each wrapper of ptx.cuh, and what is built directly on them, to arrays. nvcc makes this
// run the PTX; the emulator, the C++ models.
#include <cstdio>

#include "orbitquant-native/products.cuh"

namespace orbitquant::gpu {

enum class Probe {
  permute_bytes,
  multiply_unsigned_tile,
  multiply_tile,
  load_streaming,
  look_up,
  copy_async,
  to_bf16,
  look_up_signed,
  max_keeping_nan,
  from_int8
};

// Each thread turns eight words into four.
struct ProbeArgs {
  Probe probe;
  const uint4* inputs;
  uint4* outputs;
};

__device__ inline uint4 apply(Probe probe, const uint4* input) {
  const uint4 a = input[0], b = input[1];
  switch (probe) {
    case Probe::permute_bytes: return {permute_bytes(a.x, a.y, a.z), 0, 0, 0};
    case Probe::to_bf16: return {to_bf16(__uint_as_float(a.x)), 0, 0, 0};
    case Probe::load_streaming: {
      prefetch_range(input - 2 * lane_index(), 2 * kWarp * sizeof(uint4));
      prefetch_lines(&(input - 2 * lane_index())->y, 2 * kWarp * sizeof(uint4) - sizeof(uint32_t));
      uint4 words = load_streaming(input + 1);
      words.y = load_streaming(&input[1].y);
      words.w = load_streaming(reinterpret_cast<const uint2*>(&input[1].z)).y;
      return words;
    }
    case Probe::multiply_tile:
    case Probe::multiply_unsigned_tile: {
      Fragment<int32_t> sums{{int32_t(b.z), 0, 0, int32_t(b.w)}};
      if (probe == Probe::multiply_tile) multiply_tile({a.x, a.y}, {a.z, a.w}, {b.x, b.y}, sums);
      else multiply_tile<uint8_t>({a.x, a.y}, {a.z, a.w}, {b.x, b.y}, sums);
      return {uint32_t(sums.at[0]), uint32_t(sums.at[1]), uint32_t(sums.at[2]), uint32_t(sums.at[3])};
    }
    case Probe::look_up: {
      const auto [added, subtracted] = Codebook(*reinterpret_cast<const int8_t (*)[16]>(input)).look_up(b.x);
      return {added.x, added.y, subtracted.x, subtracted.y};
    }
    case Probe::look_up_signed: {
      const auto [added, subtracted] = Codebook(*reinterpret_cast<const int8_t (*)[16]>(input)).look_up<1>(b.x, b.y);
      return {added.x, added.y, subtracted.x, subtracted.y};
    }
    case Probe::from_int8: {
      float v[4];
      from_int8(a.x, v);
      return {__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]), __float_as_uint(v[3])};
    }
    case Probe::copy_async: {
      uint4* staged = shared<uint4[kWarp]>();
      copy_async(staged + (lane_index() ^ 1), input + 1);
      wait_for_copies();
      __syncthreads();
      return staged[lane_index()];
    }
    default: return {__float_as_uint(max_keeping_nan(__uint_as_float(a.x), __uint_as_float(a.y))), 0, 0, 0};
  }
}

__global__ void probe_kernel(ProbeArgs args, Context context) {
  const KernelScope scope(context);
  wait_for_previous_kernel();
  const int i = blockIdx.x * kWarp + thread_index();
  args.outputs[i] = apply(args.probe, args.inputs + 2 * i);
}

// Launches on the default stream, and returns whether that worked.
extern "C" [[gnu::visibility("default")]] bool launch_probe(Probe probe, const uint4* inputs, uint4* outputs,
                                                            int warps) {
  try {
    const bool overlap = platform::prepare(probe_kernel, kSharedLimit);
    platform::launch(probe_kernel, dim3(warps), kWarp, kWarp * sizeof(uint4), 0, overlap,
                     ProbeArgs{probe, inputs, outputs}, Context{});
    return true;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return false;
  }
}

}  // namespace orbitquant::gpu
