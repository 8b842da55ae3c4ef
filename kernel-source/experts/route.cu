// Route: a warp chooses for each row, and the last block to finish groups the slots by expert.
#include "common/collectives.cuh"
#include "common/numbers.cuh"

namespace orbitquant::gpu {

constexpr int kRouteWarps = 8, kRouteThreads = kRouteWarps * kWarp;
static_assert(kMaxChosen <= kWarp);

struct RouteShared {
  BlockReducer reducer;
  uint32_t keys[kRouteWarps][kMaxExperts];
  int counts[kMaxExperts];
};

// Lane j ends up with choice j. A lane touches only the keys that it wrote itself.
__device__ inline void choose_experts(const Route& op, int row, uint32_t* keys) {
  const Routing& routing = op.routing;
  const float* logits = op.logits[row];
  const auto load = [&](int expert) { return logits[expert]; };
  for_each_loaded<4>(lane_index(), kWarp, routing.experts, load, [&](int i, float logit) { keys[i] = key_of(logit); });

  int choice = 0;
  float logit = -INFINITY;
  for (int j = 0; j < routing.chosen; ++j) {
    uint64_t best = 0;
    for (int i = lane_index(); i < routing.experts; i += kWarp)
      best = Max{}(best, uint64_t{keys[i]} << 32 | ~uint32_t(i));
    best = reduce_lanes(best, Max{});
    const int expert = ~uint32_t(best);
    if (expert % kWarp == lane_index()) keys[expert] = 0;
    if (j == lane_index()) choice = expert, logit = score_of(best >> 32);
  }

  const float peak = reduce_lanes(logit, Max{}), share = expf(logit - peak);
  float total = op.among_chosen ? share : 0;
  for (int i = lane_index(); !op.among_chosen && i < routing.experts; i += kWarp) total += expf(logits[i] - peak);
  total = reduce_lanes(total, Add{});
  if (lane_index() >= routing.chosen) return;
  routing.choices[row * routing.chosen + lane_index()] = choice;
  routing.weights[row * routing.chosen + lane_index()] = share / total * op.expert_scales[choice];
}

// A warp takes each expert that was chosen, so its slots come out in order.
__device__ inline void group_by_expert(const Routing& routing, int* counts) {
  const int slots = routing.rows * routing.chosen;
  for (int i = thread_index(); i < routing.experts; i += kRouteThreads) counts[i] = 0;
  for (int i = thread_index(); i < routing.group_count; i += kRouteThreads) routing.groups[i] = {};
  __syncthreads();
  for (int slot = thread_index(); slot < slots; slot += kRouteThreads) atomicAdd(&counts[routing.choices[slot]], 1);
  __syncthreads();

  for (int expert = warp_index(); expert < routing.experts; expert += kRouteWarps) {
    if (!counts[expert]) continue;
    int place = 0, group = 0;
    for (int i = lane_index(); i < expert; i += kWarp) place += counts[i], group += counts[i] != 0;
    place = reduce_lanes(place, Add{}), group = reduce_lanes(group, Add{});
    if (lane_index() == 0) routing.groups[group] = {expert, place, counts[expert]};
    for (int first = 0; first < slots; first += kWarp) {
      const int slot = first + lane_index();
      const uint32_t matches = __ballot_sync(kAllLanes, slot < slots && routing.choices[slot] == expert);
      if (matches >> lane_index() & 1) routing.slots[place + __popc(matches & ((1u << lane_index()) - 1))] = slot;
      place += __popc(matches);
    }
  }
}

__global__ void __launch_bounds__(kRouteThreads) route(const __grid_constant__ Route op, Context context) {
  const KernelScope scope(context);
  auto& block = shared<RouteShared>();
  wait_for_previous_kernel();
  const int row = blockIdx.x * kRouteWarps + warp_index();
  if (row < op.routing.rows) choose_experts(op, row, block.keys[warp_index()]);
  // A decode step has a single block, whose own barriers are enough.
  if (gridDim.x == 1 || block.reducer.is_last_to_arrive(static_cast<uint32_t*>(context.zeroed), gridDim.x)) {
    group_by_expert(op.routing, block.counts);
  }
}

void plan_route(Plan& plan, const Route& op) {
  plan.reserve_zeroed(sizeof(uint32_t));
  add_launch(plan, "route", route, {dim3(ceil_div(op.routing.rows, kRouteWarps)), kRouteThreads, sizeof(RouteShared)},
             op);
}

}  // namespace orbitquant::gpu
