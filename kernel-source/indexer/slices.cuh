// A long prompt's rows choose and attend a slice at a time, which bounds their scratch memory.
#pragma once

#include "common/program.h"

namespace orbitquant::gpu {

constexpr int kSliceRows = 256;  // runtime/engine/footprint.py plans for it.

// The slice of a table that starts at this row.
inline Floats slice_from(const Floats& table, int first) {
  return {table[first], std::min(kSliceRows, table.rows - first), table.columns, table.stride};
}

}  // namespace orbitquant::gpu
