// The ops of a mixture of experts: Route, ExpertMatmul and Blend.

inline void choose_experts(const Route& op, int row) {
  const Routing& routing = op.routing;
  const float* logits = op.logits[row];
  int32_t* choices = routing.choices + row * routing.chosen;
  float* weights = routing.weights + row * routing.chosen;

  // An insertion sort that keeps only the best. Most experts lose to the last of those at once.
  float bests[kMaxChosen] = {};
  for (int expert = 0, kept = 0; expert < routing.experts; ++expert) {
    const float logit = logits[expert] == logits[expert] ? logits[expert] : kInfinity;
    if (kept == routing.chosen && logit <= bests[kept - 1]) continue;
    int place = kept < routing.chosen ? kept++ : kept - 1;
    for (; place > 0 && bests[place - 1] < logit; --place) {
      bests[place] = bests[place - 1], choices[place] = choices[place - 1];
    }
    bests[place] = logit, choices[place] = expert;
  }

  double total = 0;
  for (int j = 0; j < routing.chosen; ++j) total += weights[j] = exp(bests[j] - bests[0]);
  if (!op.among_chosen) {
    total = 0;
    for (int expert = 0; expert < routing.experts; ++expert) total += exp(logits[expert] - bests[0]);
  }
  for (int j = 0; j < routing.chosen; ++j) weights[j] = weights[j] / total * op.expert_scales[choices[j]];
}

// A counting sort of the slots.
inline void group_by_expert(const Routing& routing) {
  const int slots = routing.rows * routing.chosen;
  int places[kMaxExperts];
  std::fill_n(places, routing.experts, 0);
  for (int slot = 0; slot < slots; ++slot) ++places[routing.choices[slot]];
  ExpertGroup* group = routing.groups;
  for (int expert = 0, begin = 0; expert < routing.experts; ++expert) {
    const int count = std::exchange(places[expert], begin);
    if (count) *group++ = {expert, begin, count};
    begin += count;
  }
  std::fill(group, routing.groups + routing.group_count, ExpertGroup{});
  for (int slot = 0; slot < slots; ++slot) routing.slots[places[routing.choices[slot]]++] = slot;
}

inline void run(const Route& op, Team& team) {
  share_each(team, op.routing.rows, kMaxDecodeRows, [&](int row) { choose_experts(op, row); });
  group_by_expert(op.routing);
}

// The Matmul of one expert, but for the order of its rows.
inline Matmul product_of(const ExpertMatmul& op, int expert) {
  Matmul product = op.product;
  product.weight.data = tile_data(product.weight, expert * op.tiles_per_expert());
  const int64_t first_row = expert * op.tiles_per_expert() * kTileRows;
  product.weight.scales += first_row;
  if (product.bias) product.bias += first_row;
  if (product.weight.group_scales) {
    const int groups_in_an_element = product.weight.format == Format::mxfp4 ? 2 : 1;
    product.weight.group_scales += first_row * count_steps(product.weight) / groups_in_an_element;
  }
  return product;
}

// An item is one panel of one of the first `groups` groups.
template <typename Product>
void multiply_experts(const ExpertMatmul& op, Product product, int groups, Worker& worker) {
  const Routing& routing = op.routing;
  const int slots = routing.rows * routing.chosen, tiles = op.tiles_per_expert(),
            panels = panel_count(op.product.weight);
  auto* sorted = worker.scratch.take<std::remove_cvref_t<decltype(*product.operands)>>(slots);
  for (int i = 0; i < slots; ++i) sorted[i] = product.operands[op.input_of(routing.slots[i])];
  product.operands = sorted;
  std::byte* spare = take_spare_panel(op.product.weight, worker.scratch);

  for_each_claimed(worker, [&](int item) {
    const ExpertGroup group = routing.groups[item / panels];
    const Matmul own = product_of(op, group.expert);
    if constexpr (requires { product.group_scales; }) product.group_scales = own.weight.group_scales;
    Span remaining = {item % panels * kPanelTiles, tiles};
    Panel panel = take_panel(own, remaining);
    if (own.bias) prefetch(own.bias + panel.first_output(0), panel.count * kTileRows);
    if (remaining.begin == tiles && item / panels + 1 < groups) {
      panel.ahead = tile_data(op.product.weight, routing.groups[item / panels + 1].expert * tiles);
    }
    multiply_panel(product, panel, {group.begin, group.begin + group.count}, spare,
                   [&](int i, const Reals(&sums)[kStrips]) {
                     const int slot = routing.slots[i];
                     finish(own, panel, own.x.scales[op.input_of(slot)], slot, sums, op.clamp);
                   });
  });
}

inline void run(const ExpertMatmul& op, Team& team) {
  int groups = op.routing.group_count;
  while (!op.routing.groups[groups - 1].count) --groups;
  const int panels = groups * panel_count(op.product.weight);
  share(team, panels, grain_of_panels(panels, team), [&](Worker& worker) {
    const auto use = [&](const auto& product) { multiply_experts(op, product, groups, worker); };
    with_product(op.product.x, op.product.weight, worker.scratch, use);
  });
}

inline void run(const Blend& op, Team& team) {
  const int chosen = op.routing.chosen, width = op.out.columns;
  share_each(team, op.out.rows, grain_for(chosen * width), [&](int row) {
    float* __restrict out = op.out[row];
    const auto add = [&](float weight, const float* x) {
      for (int c = 0; c < width; ++c) out[c] += weight * x[c];
    };
    if (!op.accumulate) std::fill_n(out, width, 0.0f);
    for (int slot = row * chosen; slot < (row + 1) * chosen; ++slot) add(op.routing.weights[slot], op.x[slot]);
    if (op.shared.data) add(sigmoid(*op.shared_logits[row]), op.shared[row]);
  });
}
