#include "pool.h"

#include <unistd.h>

#include <chrono>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace orbitquant::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;
constexpr auto kRelaxed = std::memory_order_relaxed;

constexpr int kSpinsBeforeYield = 512;
// Long enough to bridge the Python between two steps; waking a sleeper costs about as much as a small layer.
constexpr auto kAwakeAfterWork = 1ms;
constexpr size_t kMostPrefetchedBytes = 256 << 10;  // Stays within any L2 cache.

void relax(int spins) {
  if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct alignas(64) Flag {
  std::atomic<int> value = 0;
};

// How many items of a share are taken, and above that for which piece of work. So nobody has to clear it, and
// its cache line stays with the share's thread.
struct alignas(64) Claims {
  std::atomic<uint64_t> word = 0;
};

// Decides how many threads take part. One that loses its core in the middle of its work stalls the rest
// for a whole time slice. When such stalls cost more than the help saves, a thread sits out for a while.
class Roster {
 public:
  explicit Roster(int threads) : most_(threads), active_(threads) {}

  int active() const { return active_; }

  // The leader has worked from `began` to `finished`, and then waited until `ended`.
  void record(Clock::time_point began, Clock::time_point finished, Clock::time_point ended) {
    const auto worked = finished - began, waited = ended - finished;
    const bool stalled = waited > kShortestStall + worked / 8;
    credit_ = std::min<Clock::duration>(credit_ + (stalled ? -waited : worked / 4), kMostCredit);
    if (credit_ == kMostCredit) rest_ = kShortestRest;
    if (credit_ >= 0s || active_ == 1) return;
    --active_, credit_ = 0s;
    retry_at_ = ended + rest_;
    rest_ = std::min<Clock::duration>(2 * rest_, kLongestRest);
  }

  void bring_one_back_if_due() {
    if (active_ == most_ || Clock::now() < retry_at_) return;
    ++active_, credit_ = 0s;
    retry_at_ = Clock::now() + rest_;
  }

 private:
  static constexpr Clock::duration kShortestStall = 500us, kMostCredit = 25ms, kShortestRest = 20ms, kLongestRest = 1s;

  const int most_;
  int active_;
  Clock::duration credit_ = kMostCredit, rest_ = kShortestRest;
  Clock::time_point retry_at_;
};

// The gate to the current piece of work is one word: its serial number, how many threads may take part
// (none once it is closed), and how many helpers are inside.
constexpr int kThreadsShift = 16, kSerialShift = 32;
constexpr uint64_t kInside = 0xFFFF, kThreads = kInside << kThreadsShift;

}  // namespace

struct Crew {
  explicit Crew(int count) : roster(count), claimed(count), asleep(count) {
    for (int index = 0; index < count; ++index) workers.emplace_back(*this, index);
  }

  ~Crew() {
    stopping = true;
    wake(workers.size());
    for (std::thread& thread : threads) thread.join();
  }

  void lead(const Work& next) {
    const int count = next.items > next.grain ? roster.active() : 1;
    Worker& leader = workers[0];
    if (count == 1) {
      alone = {0, next.items}, leader.scratch.release();
      next.run(next.context, leader);
      alone = kShared;
      return;
    }
    const auto began = Clock::now();
    open.work = next, open.count = count, open.upcoming = upcoming, open.upcoming_bytes = upcoming_bytes;
    open.gate.store(++serial << kSerialShift | uint64_t(count) << kThreadsShift, std::memory_order_release);
    wake(count);
    take_part(leader, serial);
    if (!(open.gate.fetch_and(~kThreads, std::memory_order_acq_rel) & kInside)) return;
    const auto finished = Clock::now();
    for (int spins = 0; open.gate.load(std::memory_order_acquire) & kInside;) wait_a_little(leader, spins);
    roster.record(began, finished, Clock::now());
  }

  void help(Worker& worker) {
    auto idle_since = Clock::now();
    for (uint32_t entered = 0, spins = 0; !stopping;) {
      uint64_t gate = open.gate.load(kRelaxed);
      if (gate >> kSerialShift != entered && int((gate & kThreads) >> kThreadsShift) > worker.index_) {
        if (!open.gate.compare_exchange_weak(gate, gate + 1, std::memory_order_acquire)) continue;
        take_part(worker, gate >> kSerialShift);
        open.gate.fetch_sub(1, std::memory_order_release);
        entered = gate >> kSerialShift, spins = 0;
      } else if (spins < kSpinsBeforeYield) {
        wait_a_little(worker, spins);
        if (spins == kSpinsBeforeYield) idle_since = Clock::now();
      } else if (Clock::now() - idle_since < kAwakeAfterWork) {
        relax(spins);
      } else {
        asleep[worker.index_].value = 1;
        if (!stopping) asleep[worker.index_].value.wait(1);
        spins = 0;
      }
    }
  }

  void take_part(Worker& worker, uint32_t number) {
    worker.scratch.release();
    worker.emptied_ = 0, worker.serial_ = number;
    worker.work_ = open.work, worker.count_ = open.count;
    const std::byte* first = open.upcoming + open.upcoming_bytes / open.count * worker.index_;
    const std::byte* end = first + std::min(open.upcoming_bytes / open.count, kMostPrefetchedBytes);
    worker.work_.run(worker.work_.context, worker);
    if (end != worker.upcoming_end_) worker.upcoming_ = first, worker.upcoming_end_ = end;
  }

  template <typename Count>
  static void wait_a_little(Worker& worker, Count& spins) {
    if (worker.upcoming_ < worker.upcoming_end_) {
      for (int line = 0; line < 8; ++line, worker.upcoming_ += 64) __builtin_prefetch(worker.upcoming_, 0, 2);
    } else {
      relax(spins);
      spins += spins < kSpinsBeforeYield;
    }
  }

  // A helper that falls asleep just now is woken for the next piece of work.
  void wake(int count) {
    for (int index = 1; index < count; ++index) {
      if (asleep[index].value && asleep[index].value.exchange(0)) asleep[index].value.notify_one();
    }
  }

  // The leader's own.
  static constexpr Span kShared = {0, -1};
  Team team{*this};
  Roster roster;
  uint64_t serial = 0;
  Span alone = kShared;  // What is left of work that it does not share.
  const std::byte* upcoming = nullptr;
  size_t upcoming_bytes = 0;
  std::mutex turn;

  // One cache line, so that entering brings a helper all it needs. The leader writes it only while nobody is inside.
  struct alignas(64) {
    std::atomic<uint64_t> gate = 0;
    Work work;
    int count;
    const std::byte* upcoming;
    size_t upcoming_bytes;
  } open;

  const pid_t process = getpid();
  std::vector<Claims> claimed;  // For each thread.
  std::vector<Flag> asleep;
  std::deque<Worker> workers;
  std::vector<std::thread> threads;
  std::atomic<bool> stopping = false;
};

void* Scratch::take_bytes(size_t bytes) {
  if (used_ == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[used_++];
  if (const size_t lines = bytes / sizeof(Line) + 1; block.count < lines) {
    block = {std::unique_ptr<Line[]>(new Line[lines]), lines};
  }
  return block.lines.get();
}

Span Worker::claim() {
  if (index_ == 0 && crew_.alone.end >= 0) return {std::exchange(crew_.alone.begin, crew_.alone.end), crew_.alone.end};
  const int64_t items = work_.items;
  const int grain = work_.grain, count = count_;
  for (; emptied_ < count; ++emptied_) {
    const int owner = (index_ + emptied_) % count, end = items * (owner + 1) / count;
    const int first = items * owner / count;
    std::atomic<uint64_t>& claimed = crew_.claimed[owner].word;
    for (uint64_t seen = claimed.load(kRelaxed);;) {
      const int taken = seen >> kSerialShift == serial_ ? int(seen) : 0, begin = first + taken;
      if (begin >= end) break;
      const int size = std::max(grain, (end - begin) / 2);
      if (claimed.compare_exchange_weak(seen, uint64_t{serial_} << kSerialShift | (taken + size), kRelaxed)) {
        return {begin, std::min(begin + size, end)};
      }
    }
  }
  return {0, 0};
}

int Team::threads() const { return crew_.roster.active(); }
void Team::run(const Work& work) { crew_.lead(work); }

void Team::announce(const void* begin, size_t bytes) {
  crew_.upcoming = static_cast<const std::byte*>(begin), crew_.upcoming_bytes = bytes;
}

Pool::~Pool() {
  // A parent's crew has no threads here to join, and its mutex may be held for ever.
  if (Crew* crew = crew_; crew && crew->process == getpid()) delete crew;
}

Crew& Pool::crew() {
  Crew* current = crew_;
  if (current && current->process == getpid()) return *current;
  auto fresh = std::make_unique<Crew>(threads_);
  for (int index = 1; index < threads_; ++index) {
    fresh->threads.emplace_back(&Crew::help, fresh.get(), std::ref(fresh->workers[index]));
  }
  return crew_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

void Pool::run(const std::function<void(Team&)>& job) {
  Crew& running = crew();
  const std::lock_guard lock(running.turn);
  running.roster.bring_one_back_if_due();
  job(running.team);
}

}  // namespace orbitquant::cpu
