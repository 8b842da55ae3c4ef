// Threads that stay alive across a whole step, and the few ways in which ops share work among them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace orbitquant::cpu {

struct Span {
  int begin, end;
};

// Uninitialized, cache-line aligned memory that lasts until the op ends.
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

  std::vector<Block> blocks_;  // The n-th request of every op reuses the n-th block.
  size_t used_ = 0;
};

struct Team;

// One thread's view of the team. Every thread runs every op, and calls the same collectives in it.
class Worker {
 public:
  Worker(Team& team, int index, int count) : index(index), count(count), team_(team) {}

  const int index, count;
  Scratch scratch;
  // Bytes that this thread will stream soon. It fetches them while it waits at a barrier.
  const std::byte *upcoming = nullptr, *upcoming_end = nullptr;

  Span share(int total) const { return share_of(index, total); }
  void barrier();

  // Scratch memory that all threads see; a barrier.
  template <typename T>
  T* shared(size_t size) {
    return static_cast<T*>(broadcast(index == 0 ? scratch.take<T>(size) : nullptr));
  }

  // Hands out [0, total) in pieces of `grain`: a thread's own share first and in order, since that is what
  // it prefetches, then what slower threads have left. Empty at the end. One such loop between two barriers.
  Span claim(int total, int grain);

 private:
  Span share_of(int thread, int total) const {
    return {int(int64_t{total} * thread / count), int(int64_t{total} * (thread + 1) / count)};
  }
  void* broadcast(void* pointer);

  Team& team_;
  unsigned phase_ = 0;  // Barriers passed.
  int robbed_ = 0;      // Shares found empty in this phase.
};

// Starts its threads on first use, and again in a forked child, which inherits none.
class Pool {
 public:
  explicit Pool(int threads) : threads_(threads) {}
  ~Pool();

  // Runs the job on every thread, the caller's included. Callers take turns.
  void run(const std::function<void(Worker&)>& job);

 private:
  Team& team();

  const int threads_;
  std::atomic<Team*> team_ = nullptr;
};

}  // namespace orbitquant::cpu
