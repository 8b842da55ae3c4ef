// Threads that help one leader through a step. The leader runs the ops in order, and shares out those that are worth
// it.
//
// A helper takes part in a piece of work only by entering it, and the leader waits only for those that
// have. So a helper that has lost its core, or is asleep, holds nobody up unless it was in the middle of its work.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace orbitquant::cpu {

struct Span {
  int begin, end;
};

// Uninitialized, cache-line aligned memory that lasts until it is released.
class Scratch {
 public:
  template <typename T>
  T* take(size_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }
  void release() { used_ = 0; }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  struct Block {
    std::unique_ptr<Line[]> lines;
    size_t count = 0;
  };
  void* take_bytes(size_t bytes);

  std::vector<Block> blocks_;  // The n-th request after every release reuses the n-th block.
  size_t used_ = 0;
};

struct Crew;
class Worker;

struct Work {
  int items, grain;
  void (*run)(const void* context, Worker&);
  const void* context;
};

// One thread's view of the piece of work that it has entered.
class alignas(64) Worker {
 public:
  Worker(Crew& crew, int index) : crew_(crew), index_(index) {}

  Scratch scratch;  // Lasts until it leaves.

  // Hands out half of what is left of a share, down to a grain: the thread's own share first and in order, since that
  // is what it prefetches, then what the others have left. Empty at the end.
  Span claim();

 private:
  friend struct Crew;
  Crew& crew_;
  const int index_;
  Work work_{};    // Its own copy, since other threads keep writing to the gate beside the original.
  int count_ = 1;  // Of the threads that may take part.
  uint32_t serial_ = 0;
  int emptied_ = 0;                                                // Shares that it has found empty.
  const std::byte *upcoming_ = nullptr, *upcoming_end_ = nullptr;  // What it fetches while it waits.
};

// The leader's view.
class Team {
 public:
  explicit Team(Crew& crew) : crew_(crew) {}

  Scratch scratch;  // For all threads. It lasts until the op ends.

  int threads() const;

  // Returns when all items are done. With no more than a grain of them, the leader does them alone.
  void run(const Work& work);

  // Names the bytes that later work will stream, so that threads fetch their shares while they wait.
  void announce(const void* begin, size_t bytes);

 private:
  Crew& crew_;
};

// Starts its threads on first use, and again in a forked child, which inherits none.
class Pool {
 public:
  explicit Pool(int threads) : threads_(threads) {}
  ~Pool();

  // The caller leads. Callers take turns.
  void run(const std::function<void(Team&)>& job);

 private:
  Crew& crew();

  const int threads_;
  std::atomic<Crew*> crew_ = nullptr;
};

}  // namespace orbitquant::cpu
