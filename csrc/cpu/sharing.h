// How an op shares its work out. The leader calls these, and they return when all is done.

template <typename Body>
void call_body(const void* body, Worker& worker) {
  (*static_cast<const Body*>(body))(worker);
}

// Each thread that takes part calls body(worker) once, which may prepare something and then claims items.
template <typename Body>
INLINE void share(Team& team, int items, int grain, const Body& body) {
  team.run({items, grain, call_body<Body>, &body});
}

template <typename Visit>
INLINE void for_each_claimed(Worker& worker, Visit visit) {
  for (Span claimed; claimed = worker.claim(), claimed.begin < claimed.end;) {
    for (int item = claimed.begin; item < claimed.end; ++item) visit(item);
  }
}

template <typename Visit>
INLINE void share_each(Team& team, int items, int grain, Visit visit) {
  share(team, items, grain, [&](Worker& worker) { for_each_claimed(worker, visit); });
}

// The items that make a grain if each has so many elements. Handing over less would cost more than doing it.
inline int grain_for(int elements) { return std::max(1, 4096 / elements); }
