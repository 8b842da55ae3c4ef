// A list of ops, planned once into kernel launches. Plain C++: the bindings need no CUDA header.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ops.h"

namespace orbitquant::gpu {

// The choices that only a GPU can make; kernels/cuda.py describes them. None changes a result.
struct Tuning {
  bool overlap_launches;
  bool release_before_wait;
  bool fuse_append;
  int fuse_quant_width;
  int prefetch_percent;
  int blocks_per_multiprocessor;
};

struct Device {
  int multiprocessors, l2_bytes;
};

Device current_device();
void require_usable_device();  // Throws if there is no driver, or the build has no code that the GPU can run.

// Where a block ran, and when it ended.
struct BlockTrace {
  int64_t multiprocessor, ended_ns;
};

// What a kernel gets besides its op.
struct Context {
  // Scratch memory, which a program's launches take turns with. They touch it only after the dependency wait.
  void* zeroed;       // All zero before each op, which leaves it so.
  void* work;         // Holds anything.
  BlockTrace* trace;  // Optional, one for each block.
  bool release_before_wait;
};

struct Launch {
  std::string name;
  int blocks;
  size_t shared_bytes;
  std::function<void(Context, uintptr_t stream, bool overlap)> start;
  bool moves_rows = false;  // The next launch does not start early, so that any kernel may read a Row before its wait.
  bool starts_early = false;  // It may start before the launch ahead of it ends. The Program decides that.
};

struct Plan {
  Tuning tuning;
  Device device;
  std::vector<Launch> launches{};
  size_t zeroed_bytes = 0, work_bytes = 0;

  void reserve_zeroed(size_t bytes) { zeroed_bytes = std::max(zeroed_bytes, (bytes + 255) / 256 * 256); }
  void reserve_work(size_t bytes) { work_bytes = std::max(work_bytes, bytes); }
};

// Each of these lies beside its kernel. `fused` is the op before, if the same launch is to do its work.
void plan_embed(Plan& plan, const Embed& op);
void plan_rms_quant(Plan& plan, const RmsQuant& op, const Normalize* fused);
void plan_normalize(Plan& plan, const Normalize& op);
void plan_gemv(Plan& plan, const Matmul& op, const RmsQuant* fused);
void plan_float_rows(Plan& plan, const Matmul& op);
void plan_route(Plan& plan, const Route& op);
void plan_expert_matmul(Plan& plan, const ExpertMatmul& op);
void plan_blend(Plan& plan, const Blend& op);
void plan_gate(Plan& plan, const Gate& op);
void plan_delay(Plan& plan, const Delay& op);
void plan_convolve(Plan& plan, const Convolve& op);
void plan_gated_convolve(Plan& plan, const GatedConvolve& op);
void plan_inject(Plan& plan, const Inject& op);
void plan_merge(Plan& plan, const Merge& op);
void plan_recall(Plan& plan, const Recall& op);
void plan_recur(Plan& plan, const Recur& op);
void plan_kv_append(Plan& plan, const KvAppend& op);
void plan_index_append(Plan& plan, const IndexAppend& op);
void plan_choose_blocks(Plan& plan, const ChooseBlocks& op);
void plan_gathered_attention(Plan& plan, const Attention& op);
void plan_bf16_attention(Plan& plan, const Attention& op, const KvAppend* fused);
void plan_prompt_attention(Plan& plan, const Attention& op);
void plan_ordered_attention(Plan& plan, const Attention& op, const KvAppend* fused);
void plan_subwarp_attention(Plan& plan, const Attention& op, const KvAppend* fused);
void plan_candidates(Plan& plan, const Candidates& op);
void plan_draw(Plan& plan, const Draw& op);
void plan_commit(Plan& plan, const Commit& op);
void plan_feedback_rounding(Plan& plan, const FeedbackRounding& op);

// How many warps of a GEMV share a tile of so many steps. Each adds up an equal run of them, and their totals are then
// added in order. A product of many rows follows that order wherever its sums are floats.
int gemv_team_size(int tiles, int steps);

bool overlaps(const Floats& a, const Floats& b);

// Attention over an INT8 cache can split a query's segments among blocks, at the cost of scratch memory.
int segments_per_query(const Attention& op);
size_t partials_bytes(const Attention& op);
bool runs_as_step(const Attention& prompt, const Device& device);

bool gemv_can_absorb(const RmsQuant& op);
bool rms_quant_can_absorb(const Normalize& op);

class Program {
 public:
  // Plans for the current device, on which the program must then run.
  Program(const std::vector<Op>& ops, Tuning tuning);

  const std::vector<Launch>& launches() const { return plan_.launches; }
  size_t zeroed_bytes() const { return plan_.zeroed_bytes; }
  size_t scratch_bytes() const { return plan_.zeroed_bytes + plan_.work_bytes; }

  // Neither allocates nor synchronizes, so it can be captured. `scratch` is zero before the first run.
  // `trace` is null, or has room for a BlockTrace for each block of each launch.
  void run(uintptr_t scratch, uintptr_t stream, uintptr_t trace) const;

 private:
  Plan plan_;
};

}  // namespace orbitquant::gpu
