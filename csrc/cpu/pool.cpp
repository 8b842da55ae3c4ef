#include "pool.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <thread>

namespace orbitquant::cpu {
namespace {

constexpr int kSpinsBeforeYield = 512;
// Long enough to bridge the Python between two steps; waking a sleeper costs about as much as a small layer.
constexpr auto kAwakeAfterJob = std::chrono::milliseconds(1);

void relax(int spins) {
  if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct alignas(64) Counter {
  std::atomic<unsigned> value = 0;
};

}  // namespace

struct Team {
  explicit Team(int count) : claimed(2 * count) {
    for (int index = 0; index < count; ++index) workers.emplace_back(*this, index, count);
  }

  ~Team() {
    post(nullptr);
    for (std::thread& thread : threads) thread.join();
  }

  void post(const std::function<void(Worker&)>* next) {
    const std::lock_guard lock(sleep_mutex);
    job = next;
    ++jobs_posted.value;
    wake.notify_all();
  }

  void serve(Worker& worker) {
    for (unsigned served = 0;; ++served) {
      const auto posted = [&] { return jobs_posted.value != served; };
      const auto deadline = std::chrono::steady_clock::now() + kAwakeAfterJob;
      for (int spins = 0; !posted() && std::chrono::steady_clock::now() < deadline; ++spins) relax(spins);
      if (!posted()) {
        std::unique_lock lock(sleep_mutex);
        wake.wait(lock, posted);
      }
      if (!job) return;
      (*job)(worker);
      worker.barrier();
    }
  }

  const pid_t process = getpid();
  std::deque<Worker> workers;
  std::vector<std::thread> threads;
  std::mutex turn, sleep_mutex;
  std::condition_variable wake;
  const std::function<void(Worker&)>* job = nullptr;
  void* broadcast = nullptr;
  Counter jobs_posted, arrivals;
  std::vector<Counter> claimed;  // [thread][phase % 2]: one is cleared while the other is in use.
};

void* Scratch::take_bytes(size_t bytes) {
  if (used_ == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[used_++];
  if (const size_t lines = bytes / sizeof(Line) + 1; block.count < lines) {
    block = {std::unique_ptr<Line[]>(new Line[lines]), lines};
  }
  return block.lines.get();
}

void Worker::barrier() {
  ++phase_;
  robbed_ = 0;
  team_.claimed[2 * index + phase_ % 2].value.store(0, std::memory_order_relaxed);
  std::atomic<unsigned>& arrivals = team_.arrivals.value;
  arrivals.fetch_add(1, std::memory_order_acq_rel);
  const unsigned everyone = phase_ * count;
  for (int spins = 0; int(arrivals.load(std::memory_order_acquire) - everyone) < 0;) {
    if (upcoming < upcoming_end) {
      for (int line = 0; line < 8; ++line, upcoming += 64) __builtin_prefetch(upcoming, 0, 2);
    } else {
      relax(spins);
      spins += spins < kSpinsBeforeYield;
    }
  }
}

void* Worker::broadcast(void* pointer) {
  if (index == 0) team_.broadcast = pointer;
  barrier();
  return team_.broadcast;
}

Span Worker::claim(int total, int grain) {
  for (; robbed_ < count; ++robbed_) {
    const int owner = (index + robbed_) % count;
    const Span share = share_of(owner, total);
    const int begin =
        share.begin + team_.claimed[2 * owner + phase_ % 2].value.fetch_add(grain, std::memory_order_relaxed);
    if (begin < share.end) return {begin, std::min(begin + grain, share.end)};
  }
  return {0, 0};
}

Pool::~Pool() {
  // A parent's team has no threads here to join, and its mutexes may be held for ever.
  if (Team* team = team_; team && team->process == getpid()) delete team;
}

Team& Pool::team() {
  Team* current = team_;
  if (current && current->process == getpid()) return *current;
  auto fresh = std::make_unique<Team>(threads_);
  for (int index = 1; index < threads_; ++index) {
    fresh->threads.emplace_back(&Team::serve, fresh.get(), std::ref(fresh->workers[index]));
  }
  return team_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

void Pool::run(const std::function<void(Worker&)>& job) {
  Team& running = team();
  const std::lock_guard lock(running.turn);
  running.post(&job);
  job(running.workers[0]);
  running.workers[0].barrier();
}

}  // namespace orbitquant::cpu
