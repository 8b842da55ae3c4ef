// The sampler's noise: Philox4x32-10, a pure function of key, step and token id.
#pragma once

#include "common/launch.cuh"

namespace orbitquant::gpu {

__device__ inline uint4 philox(uint4 counter, uint2 key) {
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t p = uint64_t{0xD2511F53} * counter.x, q = uint64_t{0xCD9E8D57} * counter.z;
    counter = {uint32_t(q >> 32) ^ counter.y ^ key.x, uint32_t(q), uint32_t(p >> 32) ^ counter.w ^ key.y, uint32_t(p)};
    key = {key.x + 0x9E3779B9, key.y + 0xBB67AE85};
  }
  return counter;
}

__device__ inline float exponential(const Sampler& sampler, int id) {
  const uint4 words = philox({uint32_t(id / 4), uint32_t(sampler.step), 0, 0}, {sampler.key[0], sampler.key[1]});
  const uint32_t word = id % 4 == 0 ? words.x : id % 4 == 1 ? words.y : id % 4 == 2 ? words.z : words.w;
  return -logf((float(word >> 9) + 0.5f) * 0x1p-23f);
}

}  // namespace orbitquant::gpu
