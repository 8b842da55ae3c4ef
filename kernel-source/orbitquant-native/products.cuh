// What a warp does with one step of weights, for each format.
//
// A product names the Reader of what a lane needs for a step, adds steps up, and gives a Fragment.
// Lane 4 * g + t reads token g, so one decoded weight serves all eight tokens.
#pragma once

#include "common/collectives.cuh"
#include "common/numbers.cuh"
#include "common/tiles.cuh"

namespace orbitquant::gpu {

// Any 16 levels from -127 to 127, looked up in registers.
//
// prmt reaches eight bytes, so there are two tables: `subtracted_` for codes 0-7 and `added_` for
// codes 8-15. A code is looked up in both, and its top bit makes prmt take only the sign (0 or -1)
// from the other half's table. The level is the difference of the two results. Tensor cores multiply
// each on its own, which leaves 7 instructions for 8 weights.
class Codebook {
 public:
  struct Parts {
    uint2 added, subtracted;
  };

  Codebook() = default;

  ORBITQUANT_SHARED explicit Codebook(const int8_t (&levels)[16]) {
    int8_t added[8]{}, subtracted[8]{}, even[8];
    for (int code = 0; code < 8; ++code) {
      even[code] = levels[2 * code];
      // Each entry makes up for the other's sign. A sign can only fall, from 0 to -1, so three rounds settle both.
      for (int round = 0; round < 3; ++round) {
        subtracted[code] = -(added[code] < 0) - levels[code];
        added[code] = levels[8 + code] - (subtracted[code] < 0);
      }
    }
    memcpy(magnitudes_, levels, sizeof(magnitudes_));
    memcpy(&even_, even, sizeof(even_));
    memcpy(&added_, added, sizeof(added_));
    memcpy(&subtracted_, subtracted, sizeof(subtracted_));
  }

  // The levels of eight codes, lowest nibble first.
  __device__ Parts look_up(uint32_t codes) const {
    return {look_up(added_, codes ^ 0x88888888), look_up(subtracted_, codes)};
  }

  // The same for codebook5, where bit 4 * n + kWord of `signs` negates nibble n. No magnitude has a sign, so the wrong
  // half's table gives 0. With a mask of 0 or -1, the level is (magnitude ^ mask) - mask: 13 instructions in all.
  template <int kWord>
  __device__ Parts look_up(uint32_t codes, uint32_t signs) const {
    const uint2 low = look_up(magnitudes_[0], codes), high = look_up(magnitudes_[1], codes ^ 0x88888888);
    const uint32_t even = signs << (7 - kWord), odd = signs << (3 - kWord);  // Each in the top bits of its bytes.
    const uint2 masks{permute_bytes(even, odd, 0xD9C8), permute_bytes(even, odd, 0xFBEA)};
    return {{(low.x | high.x) ^ masks.x, (low.y | high.y) ^ masks.y}, masks};
  }

  // The levels of eight codes whose lowest bits do not count. One table holds them all.
  __device__ uint2 look_up_even(uint32_t codes) const { return look_up(even_, codes >> 1 & 0x77777777); }

 private:
  __device__ static uint2 look_up(uint2 table, uint32_t selectors) {
    return {permute_bytes(table.x, table.y, selectors), permute_bytes(table.x, table.y, selectors >> 16)};
  }

  uint2 added_, subtracted_, even_, magnitudes_[2];
};

// A lane's share of a step: x and y from the upper row, z and w from the lower. With trellis3, w lies in the lowest
// bits of the others' nibbles.
struct Step {
  uint4 levels;
  uint16_t upper_scale, lower_scale;  // Only for int8_groups and mxfp4.
  uint32_t signs;                     // Only for codebook5.
};

// `levels` points 16 bytes further into the step for each lane. Shares of 8 or 4 bytes take the excess off again.
template <Format kFormat>
__device__ Step load_step(const uint4* levels) {
  if constexpr (kFormat == Format::trellis3) {
    const uint2 upper = load_streaming(reinterpret_cast<const uint2*>(levels) - lane_index());
    const uint32_t third = load_streaming(reinterpret_cast<const uint32_t*>(levels) + 2 * kWarp - 3 * lane_index());
    return {{upper.x, upper.y, third, 0}, 0, 0, 0};
  }
  Step step{load_streaming(levels), 0, 0, 0};
  if constexpr (kFormat == Format::codebook5) {
    step.signs = load_streaming(reinterpret_cast<const uint32_t*>(levels + kWarp) - 3 * lane_index());
  }
  return step;
}

// This lane's bytes of its token, step by step. A lane whose token the batch lacks reads the first
// one's instead, and its sums are never used.
template <typename Input>
class TokenReader {
 public:
  __device__ explicit TokenReader(const Activations& x) {
    const int token = lane_index() / 4 < x.rows ? lane_index() / 4 : 0;
    const int8_t* values = static_cast<const int8_t*>(x.values) + token * padded_columns(x.columns);
    next_ = reinterpret_cast<const Input*>(values) + lane_index() % 4;
  }

  __device__ void skip(int steps) { next_ += 4 * steps; }
  __device__ Input read(int step, bool exists) const { return exists ? next_[4 * step] : Input{}; }

 protected:
  const Input* next_;
};

// A lane's 16 bytes of its token, and the 8 that follow them. Past the end of the row those are zeros.
class TrellisReader : TokenReader<uint4> {
 public:
  struct Input {
    uint4 own;
    uint2 following;
  };

  __device__ explicit TrellisReader(const Activations& x)
      : TokenReader(x), steps_with_following_(padded_columns(x.columns) / kTileColumns - (lane_index() % 4 == 3)) {}

  __device__ void skip(int steps) {
    TokenReader::skip(steps);
    steps_with_following_ -= steps;
  }

  __device__ Input read(int step, bool exists) const {
    const auto* following = reinterpret_cast<const uint2*>(next_ + 4 * step + 1);
    return {TokenReader::read(step, exists), exists && step < steps_with_following_ ? *following : uint2{}};
  }

 private:
  int steps_with_following_;
};

// A trellis adds each nibble to the level eight columns later, which another lane may hold. So the lane that has the
// nibble multiplies it by the token's bytes of those later columns instead. Splitting a word of nibbles into bytes
// gives the even columns and then the odd ones, and the token is put in that order too.
template <uint32_t kUsedBits>
__device__ void add_shifts(uint32_t upper, uint32_t lower, uint2 later, Fragment<int32_t>& sums) {
  const uint2 token{permute_bytes(later.x, later.y, 0x6420), permute_bytes(later.x, later.y, 0x7531)};
  multiply_tile({upper & kUsedBits, upper >> 4 & kUsedBits}, {lower & kUsedBits, lower >> 4 & kUsedBits}, token, sums);
}

template <Format kFormat>
struct Product;

template <>
struct Product<Format::codebook4> {
  using Reader = TokenReader<uint4>;
  Fragment<int32_t> added{}, subtracted{};

  __device__ void add(const Codebook& codebook, Step step, uint4 token) {
    add(codebook.look_up(step.levels.x), codebook.look_up(step.levels.z), {token.x, token.y});
    add(codebook.look_up(step.levels.y), codebook.look_up(step.levels.w), {token.z, token.w});
  }

  __device__ void add(Codebook::Parts upper, Codebook::Parts lower, uint2 token) {
    multiply_tile(upper.added, lower.added, token, added);
    multiply_tile(upper.subtracted, lower.subtracted, token, subtracted);
  }

  __device__ Fragment<int32_t> result() const {
    Fragment<int32_t> sums;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.at[i] = added.at[i] - subtracted.at[i];
    return sums;
  }
};

template <>
struct Product<Format::codebook5> : Product<Format::codebook4> {
  using Product<Format::codebook4>::add;

  __device__ void add(const Codebook& codebook, Step step, uint4 token) {
    const auto [x, y, z, w] = step.levels;
    add(codebook.look_up<0>(x, step.signs), codebook.look_up<2>(z, step.signs), {token.x, token.y});
    add(codebook.look_up<1>(y, step.signs), codebook.look_up<3>(w, step.signs), {token.z, token.w});
  }
};

template <>
struct Product<Format::trellis4> : Product<Format::codebook4> {
  using Reader = TrellisReader;

  __device__ void add(const Codebook& codebook, Step step, Reader::Input token) {
    const auto [x, y, z, w] = step.levels;
    Product<Format::codebook4>::add(codebook, step, token.own);
    add_shifts<0x0F0F0F0F>(x, z, {token.own.z, token.own.w}, added);
    add_shifts<0x0F0F0F0F>(y, w, token.following, added);
  }
};

template <>
struct Product<Format::trellis3> {
  using Reader = TrellisReader;
  Fragment<int32_t> sums{};

  __device__ void add(const Codebook& codebook, Step step, Reader::Input token) {
    const uint32_t x = step.levels.x, y = step.levels.y, z = step.levels.z;
    const uint32_t w = (x << 1 & 0x22222222) | (y << 2 & 0x44444444) | (z << 3 & 0x88888888);
    multiply_tile(codebook.look_up_even(x), codebook.look_up_even(z), {token.own.x, token.own.y}, sums);
    multiply_tile(codebook.look_up_even(y), codebook.look_up_even(w), {token.own.z, token.own.w}, sums);
    add_shifts<0x0E0E0E0E>(x, z, {token.own.z, token.own.w}, sums);
    add_shifts<0x0E0E0E0E>(y, w, token.following, sums);
  }
  __device__ Fragment<int32_t> result() const { return sums; }
};

template <>
struct Product<Format::int8> {
  using Reader = TokenReader<uint2>;
  Fragment<int32_t> sums{};

  __device__ void add(const Codebook&, Step step, uint2 token) {
    multiply_tile({step.levels.x, step.levels.y}, {step.levels.z, step.levels.w}, token, sums);
  }
  __device__ Fragment<int32_t> result() const { return sums; }
};

template <>
struct Product<Format::int8_groups> {
  static_assert(step_columns(Format::int8_groups) == kGroupColumns);
  using Reader = TokenReader<uint2>;
  Fragment<float> sums{};

  __device__ void add(const Codebook& codebook, Step step, uint2 token) {
    Product<Format::int8> group;
    group.add(codebook, step, token);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums.at[i] = fmaf(float(group.sums.at[i]), from_bf16(i < 2 ? step.upper_scale : step.lower_scale), sums.at[i]);
    }
  }
  __device__ Fragment<float> result() const { return sums; }
};

// A step has two groups of 32 columns: lanes t = 0 and 1 hold the first, and the others the second. So a token takes
// two of the tensor cores' eight columns, each with zeros for one group, and a product serves only four tokens. Lane t
// then gets both sums of the pair of columns t.
template <>
struct Product<Format::mxfp4> {
  static constexpr int kTokens = kMaxDecodeRows / 2;

  // The token in a pair of columns. A Fragment has tokens 2t and 2t + 1 in lane t, which one shuffle then achieves.
  __device__ static int token_in(int pair) { return pair % 2 * 2 + pair / 2; }

  struct Input {
    uint4 values;
    float2 scales;
  };

  // Its `x` has the values of the token in the pair g / 2, and the group scales of that in the pair t.
  class Reader : TokenReader<uint4> {
   public:
    __device__ explicit Reader(const Activations& x)
        : TokenReader(x), scales_(reinterpret_cast<const float2*>(x.group_scales)) {}

    __device__ void skip(int steps) {
      TokenReader::skip(steps);
      scales_ += steps;
    }

    __device__ Input read(int step, bool exists) const {
      const bool is_own_group = lane_index() / 4 % 2 == lane_index() % 4 / 2;
      return {TokenReader::read(step, exists && is_own_group), exists ? scales_[step] : float2{}};
    }

   private:
    const float2* scales_;
  };

  float upper = 0, lower = 0;

  __device__ void add(const Codebook& codebook, Step step, Input token) {
    // Sums that start at the bits of 1.5 * 2^23 are floats as they are, and their difference is exact.
    constexpr int32_t kStart = 0x4B400000;
    Product<Format::codebook4> parts{{kStart, kStart, kStart, kStart}, {kStart, kStart, kStart, kStart}};
    parts.add(codebook, step, token.values);
    const auto sum = [&](int i) {
      return __uint_as_float(parts.added.at[i]) - __uint_as_float(parts.subtracted.at[i]);
    };
    const auto power = [](uint32_t bits) { return __uint_as_float(bits & 0x7F800000); };
    const uint32_t upper_pair = step.upper_scale, lower_pair = step.lower_scale;
    upper = fmaf(sum(0), power(upper_pair << 23) * token.scales.x, upper);
    upper = fmaf(sum(1), power(upper_pair << 15) * token.scales.y, upper);
    lower = fmaf(sum(2), power(lower_pair << 23) * token.scales.x, lower);
    lower = fmaf(sum(3), power(lower_pair << 15) * token.scales.y, lower);
  }

  __device__ Fragment<float> result() const {
    return {upper, __shfl_xor_sync(kAllLanes, upper, 2), lower, __shfl_xor_sync(kAllLanes, lower, 2)};
  }
};

// Float32 tokens would lose bits in a tensor core, so here each lane multiplies its own weights by all tokens.
template <>
struct Product<Format::bf16> {
  struct Tokens {
    const float4* first;
    int stride, count;
  };

  struct Reader {
    Tokens next;

    __device__ explicit Reader(const Activations& x) {
      next = {static_cast<const float4*>(x.values) + lane_index() % 4, padded_columns(x.columns) / 4, x.rows};
    }
    __device__ void skip(int steps) { next.first += 4 * steps; }
    __device__ Tokens read(int step, bool exists) const {
      return {next.first + 4 * step, next.stride, exists ? next.count : 0};
    }
  };

  float upper[kMaxDecodeRows]{}, lower[kMaxDecodeRows]{};

  __device__ static float dot(uint32_t first_pair, uint32_t second_pair, float4 x, float sum) {
    sum = fmaf(from_upper_bf16(first_pair), x.y, fmaf(from_bf16(first_pair), x.x, sum));
    return fmaf(from_upper_bf16(second_pair), x.w, fmaf(from_bf16(second_pair), x.z, sum));
  }

  __device__ void add(uint4 levels, int token, float4 x) {
    upper[token] = dot(levels.x, levels.y, x, upper[token]);
    lower[token] = dot(levels.z, levels.w, x, lower[token]);
  }

  __device__ void add(const Codebook&, Step step, Tokens tokens) {
#pragma unroll
    for (int token = 0; token < kMaxDecodeRows; ++token) {
      if (token == tokens.count) break;
      add(step.levels, token, *tokens.first);
      tokens.first += tokens.stride;
    }
  }

  __device__ Fragment<float> result() const {
    Fragment<float> sums{};
#pragma unroll
    for (int token = 0; token < kMaxDecodeRows; ++token) {
      const float upper_sum = reduce_lanes(upper[token], Add{}, 4), lower_sum = reduce_lanes(lower[token], Add{}, 4);
      if (token / 2 == lane_index() % 4) sums.at[token % 2] = upper_sum, sums.at[2 + token % 2] = lower_sum;
    }
    return sums;
  }
};

}  // namespace orbitquant::gpu
