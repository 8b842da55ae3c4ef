// The kernels are written once and compiled for each instruction set, by one small file each.
//
// Such a file includes this header, and with it all library code, before it raises the target. So no
// inline function that the linker may share between files ever holds an instruction that a CPU lacks.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "ops.h"
#include "pool.h"

#define ORBITQUANT_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  ORBITQUANT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET _Pragma("clang attribute pop")
#else
#define BEGIN_TARGET(features) ORBITQUANT_PRAGMA(GCC target(features))
#define END_TARGET
#endif

#define UNROLL _Pragma("GCC unroll 32")
#define INLINE [[gnu::always_inline]] inline

namespace orbitquant::cpu {

void run_avx512_vnni(std::span<const Op> ops, Worker& worker);
void run_avx512(std::span<const Op> ops, Worker& worker);
void run_avx2(std::span<const Op> ops, Worker& worker);
void run_portable(std::span<const Op> ops, Worker& worker);

}  // namespace orbitquant::cpu
