// Every op for one instruction set, and the loop that runs a list of them. The including file has opened
// a namespace and defined the vector operations; each header here builds on those before it.

#include "numbers.h"
#include "sharing.h"
#include "rms_quant.h"
#include "operands.h"
#include "decoders.h"
#include "matmul.h"
#include "experts.h"
#include "recurrent.h"
#include "streams.h"
#include "kv_append.h"
#include "softmax.h"
#include "attention_tiles.h"
#include "gathered_tile.h"
#include "attention.h"
#include "indexer.h"
#include "scoring.h"
#include "draw.h"
#include "trellis_search.h"
#include "feedback_rounding.h"

// std::visit would call these from library code, which is compiled for the baseline target.
template <size_t kIndex = 0>
INLINE void run_one(const Op& op, Team& team) {
  if (const auto* args = std::get_if<kIndex>(&op)) return run(*args, team);
  if constexpr (kIndex + 1 < std::variant_size_v<Op>) run_one<kIndex + 1>(op, team);
}

// A step's weights push everything else out of the caches, and the leader would wait for these while the rest idle.
INLINE void prefetch_for(const Op& op) {
  prefetch(reinterpret_cast<const char*>(&op + 1), sizeof(Op));
  if (const auto* quant = std::get_if<RmsQuant>(&op)) prefetch(quant->mixing.multiplier, quant->x.columns);
}

inline void run_all(std::span<const Op> ops, Team& team) {
  for (size_t index = 0, next_product = 0; index < ops.size(); ++index) {
    if (next_product <= index) {
      next_product = index + 1;
      while (next_product < ops.size() && !std::holds_alternative<Matmul>(ops[next_product])) ++next_product;
      announce(next_product < ops.size() ? std::get_if<Matmul>(&ops[next_product]) : nullptr, team);
    }
    if (index + 1 < ops.size()) prefetch_for(ops[index + 1]);
    team.scratch.release();
    run_one(ops[index], team);
  }
}
