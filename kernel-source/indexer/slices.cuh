// A long prompt's rows choose and attend a slice at a time, which bounds their scratch memory.
#pragma once

#include "common/program.h"

namespace orbitquant::gpu {

constexpr int kRowsPerLaunch = 256;  // runtime/engine/index_footprint.py plans for it.

// The slice of a table that starts at this row.
inline Floats slice_from(const Floats& table, int first) {
  return {table[first], std::min(kRowsPerLaunch, table.rows - first), table.columns, table.stride};
}

}  // namespace orbitquant::gpu
