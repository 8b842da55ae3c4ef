// Every op for one instruction set, and the loop that runs a list of them. The including file has opened
// a namespace and defined the vector operations; each header here builds on those before it.

#include "numbers.h"
#include "rms_quant.h"
#include "operands.h"
#include "matmul.h"
#include "experts.h"
#include "recurrent.h"
#include "kv_append.h"
#include "attention.h"
#include "scoring.h"
#include "draw.h"

// std::visit would call these from library code, which is compiled for the baseline target.
template <size_t kIndex = 0>
INLINE void run_one(const Op& op, Worker& worker) {
  if (const auto* args = std::get_if<kIndex>(&op)) return run(*args, worker);
  if constexpr (kIndex + 1 < std::variant_size_v<Op>) run_one<kIndex + 1>(op, worker);
}

inline void run_all(std::span<const Op> ops, Worker& worker) {
  size_t next_product = 0;
  for (size_t index = 0; index < ops.size(); ++index) {
    if (index > 0) worker.barrier();
    worker.scratch.release();
    run_one(ops[index], worker);
    if (next_product > index) continue;
    next_product = index + 1;
    while (next_product < ops.size() && !std::holds_alternative<Matmul>(ops[next_product])) ++next_product;
    worker.upcoming = worker.upcoming_end;
    if (next_product < ops.size()) announce(*std::get_if<Matmul>(&ops[next_product]), worker);
  }
}
