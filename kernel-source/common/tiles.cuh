// Where a matrix's levels lie. orbitquant/formats/layouts.py puts them there.
//
// A tile of 16 rows is a run of steps. A step holds 32 bytes of each row and is what one warp reads
// with one 16-byte load per lane: lane 4 * g + t gets bytes 8 * t to 8 * t + 7 of row g, then the
// same of row g + 8. That is the shape multiply_tile() takes, whatever the format.
// With codebook5, a word of signs for each lane follows. With trellis3, a lane has three words for its four: first
// come every lane's first two, and then every lane's third.
#pragma once

#include "common/launch.cuh"

namespace orbitquant::gpu {

constexpr int kLevelBytes = 512;  // Of a step.

ORBITQUANT_SHARED constexpr int step_bytes(Format format) {
  if (format == Format::trellis3) return kLevelBytes - 4 * kWarp;
  return format == Format::codebook5 ? kLevelBytes + 4 * kWarp : kLevelBytes;
}

ORBITQUANT_SHARED constexpr int step_columns(Format format) {
  return has_codebook(format) ? 64 : format == Format::bf16 ? 16 : 32;
}

ORBITQUANT_SHARED int padded_columns(int columns) { return round_up(columns, kTileColumns); }
ORBITQUANT_SHARED int count_tiles(const Matrix& matrix) { return ceil_div(matrix.rows, kTileRows); }
ORBITQUANT_SHARED int steps_per_tile(const Matrix& matrix) {
  return padded_columns(matrix.columns) / step_columns(matrix.format);
}

// A row's bytes, counted as in a row-major matrix. Not for codebook5 or trellis3.
struct TiledRow {
  const uint8_t* first;

  __device__ TiledRow(const Matrix& matrix, int row) {
    const int64_t step = int64_t{row / kTileRows} * steps_per_tile(matrix);
    const int lane = 4 * (row % 8);
    const int half = row % kTileRows / 8;
    first = static_cast<const uint8_t*>(matrix.data) + step * kLevelBytes + 16 * lane + 8 * half;
  }

  __device__ const uint8_t* byte(int offset) const {
    return first + offset / 32 * kLevelBytes + 16 * (offset % 32 / 8) + offset % 8;
  }
};

}  // namespace orbitquant::gpu
