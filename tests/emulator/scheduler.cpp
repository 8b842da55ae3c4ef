// Runs queued kernels a block at a time, and each warp as far as it can go before the next: the
// schedule under which a missing barrier does the most harm.
//
// To test the dependency wait, one block of a kernel that may overlap runs up to its wait before the
// kernel ahead of it has begun. Whatever it reads or writes too early then shows in the results.
#include <array>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "emulator.h"
#include "fiber.h"

namespace emulator {
namespace {

constexpr int kLanes = 32, kMostThreads = 1024;

enum class Order { forward, reversed, shuffled };
Order order = Order::forward;
std::mt19937 shuffler;

std::vector<int> in_order(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::reversed) std::reverse(indices.begin(), indices.end());
  if (order == Order::shuffled) std::shuffle(indices.begin(), indices.end(), shuffler);
  return indices;
}

std::string describe(Place place) { return std::string(place.file_name()) + ":" + std::to_string(place.line()); }

enum class State { ready, at_warp, at_barrier, at_dependency, done };

struct Thread {
  Fiber fiber;
  State state;
  Place place;
  bool has_waited;
};

struct Warp {
  alignas(16) char slots[2][kLanes * kLargestExchange];  // A lane may refill one while others still read the other.
  int turn;
};

class Block {
 public:
  void start(const Kernel& kernel, int index) {
    const dim3 grid = kernel.grid;
    kernel_ = &kernel, index_ = dim3(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
    // Of the exact size, for AddressSanitizer, and NaN or -1 in every type.
    shared_.reset(new char[kernel.shared_bytes]);
    std::memset(shared_.get(), 0xFF, kernel.shared_bytes);
    lane_order_ = in_order(kLanes), warp_order_ = in_order(kernel.threads / kLanes);
    for (int i = 0; i < kernel.threads; ++i) {
      threads_[i].fiber.restart(run_thread, i);
      threads_[i].state = State::ready, threads_[i].has_waited = false;
    }
  }

  // Runs to the end, or if `early`, until every thread has reached the dependency wait.
  void run(bool early) {
    running = this, early_ = early;
    blockIdx = index_, blockDim = dim3(kernel_->threads), gridDim = kernel_->grid;
    Thread* const all = threads_.data();
    for (int i = 0; i < kernel_->threads; ++i) {
      if (all[i].state == State::at_dependency) all[i].state = State::ready;
    }
    do {
      for (const int warp : warp_order_) run_warp(warp);
    } while (release(all, kernel_->threads, State::at_barrier, "a barrier"));
  }

  void* shared() { return shared_.get(); }
  char* slots() { return warps_[threadIdx.x / kLanes].slots[warps_[threadIdx.x / kLanes].turn]; }

  void park(State state, Place place = {}) {
    Thread& thread = threads_[threadIdx.x];
    thread.state = state, thread.place = place;
    thread.fiber.switch_to(scheduler_);
  }

  void wait_for_previous_kernel() {
    threads_[threadIdx.x].has_waited = true;
    if (early_) park(State::at_dependency);
  }

  // An exception could not cross from a fiber's stack to the scheduler's.
  void abandon(std::string reason) {
    failure_ = std::move(reason);
    park(State::done);
  }

  static inline Block* running;

 private:
  static void run_thread() {
    Fiber::entered();
    running->kernel_->thread();
    if (!running->threads_[threadIdx.x].has_waited) running->abandon("a thread ended without the dependency wait");
    running->park(State::done);
  }

  void run_warp(int warp) {
    Thread* const lanes = &threads_[warp * kLanes];
    do {
      for (const int lane : lane_order_) {
        if (lanes[lane].state != State::ready) continue;
        threadIdx = dim3(warp * kLanes + lane, 0, 0);
        scheduler_.switch_to(lanes[lane].fiber);
        if (!failure_.empty()) throw std::runtime_error(std::exchange(failure_, ""));
      }
      warps_[warp].turn ^= 1;
    } while (release(lanes, kLanes, State::at_warp, "a warp-wide operation"));
  }

  // If any of these threads is at such a meeting point, all must be at the same one.
  static bool release(Thread* threads, int count, State meeting, const char* name) {
    const auto find = [&](State state) {
      return std::find_if(threads, threads + count, [&](const Thread& thread) { return thread.state == state; });
    };
    const Thread* first = find(meeting);
    if (first == threads + count || find(State::at_dependency) != threads + count) return false;
    for (Thread* thread = threads; thread != threads + count; ++thread) {
      if (thread->state != meeting || thread->place.line() != first->place.line()) {
        throw std::runtime_error(std::string("not all threads reach ") + name + " at " + describe(first->place));
      }
      thread->state = State::ready;
    }
    return true;
  }

  const Kernel* kernel_;
  dim3 index_;
  bool early_;
  std::unique_ptr<char[]> shared_;
  std::vector<int> lane_order_, warp_order_;
  std::array<Thread, kMostThreads> threads_;
  std::array<Warp, kMostThreads / kLanes> warps_{};
  Fiber scheduler_;
  std::string failure_;
};

std::vector<Kernel> queue;
Block contexts[2];  // A kernel's blocks take turns in one, while the next kernel's first waits in the other.

void run_kernels(const std::vector<Kernel>& kernels) {
  const auto start = [&](size_t i) {
    const dim3 grid = kernels[i].grid;
    std::vector<int> blocks = in_order(grid.x * grid.y * grid.z);
    contexts[i % 2].start(kernels[i], blocks[0]);
    if (i > 0 && kernels[i].overlap) contexts[i % 2].run(true);
    return blocks;
  };
  std::vector<int> next;
  if (!kernels.empty()) next = start(0);
  for (size_t i = 0; i < kernels.size(); ++i) {
    const std::vector<int> blocks = std::move(next);
    if (i + 1 < kernels.size()) next = start(i + 1);
    for (size_t turn = 0; turn < blocks.size(); ++turn) {
      if (turn > 0) contexts[i % 2].start(kernels[i], blocks[turn]);
      contexts[i % 2].run(false);
    }
  }
}

}  // namespace

void enqueue(Kernel kernel) {
  const dim3 grid = kernel.grid;
  const bool grid_fits = grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.y <= 65535 && grid.z <= 65535;
  if (!grid_fits || kernel.threads % kLanes || kernel.threads < 1 || kernel.threads > kMostThreads) {
    queue.clear();
    throw std::runtime_error("invalid launch configuration");
  }
  queue.push_back(std::move(kernel));
}

void* shared_memory() { return Block::running->shared(); }
void wait_for_block(Place place) { Block::running->park(State::at_barrier, place); }
void wait_for_previous_kernel() { Block::running->wait_for_previous_kernel(); }
void* own_exchange_slot(size_t bytes) { return Block::running->slots() + threadIdx.x % kLanes * bytes; }

const void* wait_for_warp(Place place) {
  const void* slots = Block::running->slots();
  Block::running->park(State::at_warp, place);
  return slots;
}

void fail(const char* reason, Place place) {
  Block::running->abandon(reason + (" at " + describe(place)));
  __builtin_unreachable();
}

#pragma GCC visibility push(default)

extern "C" void emulator_set_order(int new_order, unsigned seed) {
  order = static_cast<Order>(new_order);
  shuffler.seed(seed);
}

// Runs what was launched. Returns what went wrong, or null.
extern "C" const char* emulator_synchronize() {
  static std::string failure;
  try {
    run_kernels(std::exchange(queue, {}));
    return nullptr;
  } catch (const std::exception& error) {
    failure = error.what();
    return failure.c_str();
  }
}

#pragma GCC visibility pop

}  // namespace emulator
