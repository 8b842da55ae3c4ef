// Turns ops into launches, fusing neighbours. A fused launch still writes everything that its two
// ops would, with the same bits, so no later op can tell.
#include "common/program.h"

#include <stdexcept>

namespace orbitquant::gpu {
namespace {

bool same(const Floats& a, const Floats& b) {
  return a.data == b.data && a.rows == b.rows && a.columns == b.columns && a.stride == b.stride;
}

// A norm after a sublayer, and the next sublayer's input. One that does not accumulate was asked to stand alone.
bool can_fuse(const Normalize& norm, const RmsQuant& quant, const Tuning& tuning) {
  return norm.accumulate && same(norm.out, quant.x) && quant.x.columns <= tuning.fuse_quant_width &&
         rms_quant_can_absorb(norm);
}

// Every block of the product repeats the quantization, while faster blocks already write results.
bool can_fuse(const RmsQuant& quant, const Matmul& product, const Tuning& tuning) {
  const Activations &made = quant.out, &used = product.x;
  return made.values == used.values && made.scales == used.scales && made.rows == used.rows &&
         made.columns == used.columns && made.columns <= tuning.fuse_quant_width && gemv_can_absorb(quant) &&
         !overlaps(quant.x, product.out);
}

// Likewise, every block of the attention derives its queries from qkv.
bool can_fuse(const KvAppend& append, const Attention& attention, const Tuning& tuning) {
  const Floats& made = append.queries;
  const Cache &written = append.cache, &read = attention.cache;
  const bool same_queries = same(made, attention.queries);
  const bool same_cache = written.keys == read.keys && written.values == read.values && written.heads == read.heads &&
                          written.page_table == read.page_table && written.page_size == read.page_size &&
                          written.head_size == read.head_size;
  return tuning.fuse_append && append.stores() && append.rows == attention.rows && same_queries && same_cache &&
         made.rows <= kMaxDecodeRows && !overlaps(append.qkv, made) && !overlaps(append.qkv, attention.out) &&
         !overlaps(made, attention.out) && !attention.chosen;
}

struct Planner {
  Plan& plan;

  void operator()(const Embed& op) const { plan_embed(plan, op); }
  void operator()(const RmsQuant& op, const Normalize* fused = nullptr) const { plan_rms_quant(plan, op, fused); }
  void operator()(const Normalize& op) const { plan_normalize(plan, op); }
  void operator()(const Matmul& op, const RmsQuant* fused = nullptr) const {
    if (op.x.rows > kMaxDecodeRows) plan_float_rows(plan, op);
    else plan_gemv(plan, op, fused);
  }
  void operator()(const Route& op) const { plan_route(plan, op); }
  void operator()(const ExpertMatmul& op) const { plan_expert_matmul(plan, op); }
  void operator()(const Blend& op) const { plan_blend(plan, op); }
  void operator()(const Gate& op) const { plan_gate(plan, op); }
  void operator()(const Delay& op) const { plan_delay(plan, op); }
  void operator()(const Convolve& op) const { plan_convolve(plan, op); }
  void operator()(const GatedConvolve& op) const { plan_gated_convolve(plan, op); }
  void operator()(const Inject& op) const { plan_inject(plan, op); }
  void operator()(const Merge& op) const { plan_merge(plan, op); }
  void operator()(const Recall& op) const { plan_recall(plan, op); }
  void operator()(const Recur& op) const { plan_recur(plan, op); }
  void operator()(const KvAppend& op) const { plan_kv_append(plan, op); }
  void operator()(const IndexAppend& op) const { plan_index_append(plan, op); }
  void operator()(const ChooseBlocks& op) const { plan_choose_blocks(plan, op); }
  void operator()(const Candidates& op) const { plan_candidates(plan, op); }
  void operator()(const Draw& op) const { plan_draw(plan, op); }
  void operator()(const Commit& op) const { plan_commit(plan, op); }
  void operator()(const FeedbackRounding& op) const { plan_feedback_rounding(plan, op); }
  void operator()(const Attention& op, const KvAppend* fused = nullptr) const {
    if (op.chosen) return plan_gathered_attention(plan, op);
    if (!op.cache.key_scales) return plan_bf16_attention(plan, op, fused);
    if (op.is_prompt && !runs_as_step(op, plan.device)) return plan_prompt_attention(plan, op);
    const bool has_many_rows = op.is_prompt && op.queries.rows > kMaxDecodeRows;
    if (op.layout == AttentionSchedule::subwarp || has_many_rows) return plan_subwarp_attention(plan, op, fused);
    plan_ordered_attention(plan, op, fused);
  }

  template <typename First, typename Second>
  bool try_fusing(const Op& first_op, const Op& second_op) const {
    const auto* first = std::get_if<First>(&first_op);
    const auto* second = std::get_if<Second>(&second_op);
    if (!first || !second || !can_fuse(*first, *second, plan.tuning)) return false;
    (*this)(*second, first);
    return true;
  }
};

// Attention's blocks leave no room for a GEMV's. If there are more of them than multiprocessors, those that drain
// first would each take two blocks of a GEMV that starts early, and the others none.
bool crowds_out(const Op& earlier, const Launch& its_last_launch, const Op& later, const Device& device) {
  return std::holds_alternative<Attention>(earlier) && std::holds_alternative<Matmul>(later) &&
         its_last_launch.blocks > device.multiprocessors;
}

}  // namespace

bool overlaps(const Floats& a, const Floats& b) {
  const auto end = [](const Floats& table) { return table[table.rows - 1] + table.columns; };
  return std::less{}(a.data, end(b)) && std::less{}(b.data, end(a));
}

Program::Program(const std::vector<Op>& ops, Tuning tuning) : plan_{tuning, current_device()} {
  const Planner planner{plan_};
  std::vector<Launch>& launches = plan_.launches;
  for (size_t next = 0; next < ops.size();) {
    const size_t first = launches.size();
    const bool fused = next + 1 < ops.size() && (planner.try_fusing<Normalize, RmsQuant>(ops[next], ops[next + 1]) ||
                                                 planner.try_fusing<RmsQuant, Matmul>(ops[next], ops[next + 1]) ||
                                                 planner.try_fusing<KvAppend, Attention>(ops[next], ops[next + 1]));
    if (!fused) std::visit(planner, ops[next]);
    const size_t end = next + (fused ? 2 : 1);

    // The program's first launch never starts early: the kernel before it may be the one that writes its weights.
    for (size_t i = std::max<size_t>(first, 1); i < launches.size(); ++i) {
      const Launch& ahead = launches[i - 1];
      const bool crowded = i == first && crowds_out(ops[next - 1], ahead, ops[end - 1], plan_.device);
      launches[i].starts_early = tuning.overlap_launches && !ahead.moves_rows && !crowded;
    }
    next = end;
  }
}

void Program::run(uintptr_t scratch, uintptr_t stream, uintptr_t trace) const {
  Context context{
      .zeroed = reinterpret_cast<void*>(scratch),
      .work = reinterpret_cast<void*>(scratch + plan_.zeroed_bytes),
      .trace = reinterpret_cast<BlockTrace*>(trace),
      .release_before_wait = plan_.tuning.release_before_wait,
  };
  for (const Launch& launch : plan_.launches) {
    launch.start(context, stream, launch.starts_early);
    if (context.trace) context.trace += launch.blocks;
  }
}

}  // namespace orbitquant::gpu
