// The limits and the types that all ops share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ORBITQUANT_SHARED __host__ __device__ inline
#else
#define ORBITQUANT_SHARED inline
#endif

namespace orbitquant {

constexpr int kMaxDecodeRows = 8;
constexpr int kTileRows = 16;  // Matrices are padded to whole tiles of 16 x 64 weights.
constexpr int kTileColumns = 64;
constexpr int kGroupColumns = 32;
constexpr int kMaxWidth = 32768;  // Of a matrix row; keeps INT32 sums from overflowing.
constexpr int kMaxHeadSize = 512;
constexpr int kMaxKeySize = 256;  // Of a recurrent layer's state.
constexpr int kConvolutionTaps = 4;
constexpr int kMaxExperts = 1024;
constexpr int kMaxChosen = 32;  // Experts for one row.
constexpr int kMaxEndIds = 8;
constexpr int kMaxBiases = 1024;
constexpr int kPagePositions = 128;
constexpr int kTilePositions = 64;  // The units of attention's sums, counted from position 0.
constexpr int kSegmentPositions = 512;
constexpr int kBlockPositions = 4;  // What an indexer chooses at a time.
constexpr int kQuarterPositions = kTilePositions / 4;
// Floor of a largest magnitude before it becomes a scale, so that 127 / peak stays finite.
constexpr float kLeastPeak = 0x1p-120f;

ORBITQUANT_SHARED constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
ORBITQUANT_SHARED constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

// A float32 table whose rows are contiguous and `stride` elements apart. Only 4-byte aligned.
struct Floats {
  float* data;
  int32_t rows, columns, stride;

  ORBITQUANT_SHARED float* operator[](int row) const { return data + int64_t{row} * stride; }
};

// One token on its way through the layers. Several rows may belong to one sequence, as all do in
// prefill. An inactive row's token, position and sequence may be out of range: nothing is read
// through them, and the row writes nothing to the cache.
struct Row {
  int32_t token, position;
  int32_t sequence;     // Whose cache it reads and writes.
  int32_t sampler;      // Draws from this row's logits, unless it is idle.
  int32_t rope_offset;  // Added to a position to index the RoPE table.
  int32_t active;
  int32_t draft_depth;  // How many of the tokens up to its own are draft tokens; see Scoring.
};

}  // namespace orbitquant
