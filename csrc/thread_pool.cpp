#include "thread_pool.h"

#include <chrono>

#include "require.h"

namespace chairlift {
namespace {

// Longer than Python takes between two steps, and far too short to show on an idle server.
constexpr auto kSpinTime = std::chrono::microseconds(500);

// Spins for a few microseconds, then offers the core to whoever else is ready, such as HTTP.
template <class Condition>
bool spin_briefly(Condition met) {
  for (int turn = 0; turn < 256; ++turn) {
    if (met()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

size_t checked(int threads) {
  require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024");
  return threads;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : runs_(checked(threads)) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([=] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++round_;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

int ThreadPool::Run::claim(bool from_end) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t next = seen, end = seen >> 32;
    if (next == end) return -1;
    const uint64_t rest = from_end ? seen - (uint64_t{1} << 32) : seen + 1;
    if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire))
      return from_end ? end - 1 : next;
  }
}

void ThreadPool::share(int tasks) {
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto boundary = [&](int thread) -> uint64_t { return first_task(thread, tasks); };
  for (int thread = 0; thread < size(); ++thread)
    runs_[thread].range.store(boundary(thread) | boundary(thread + 1) << 32,
                              std::memory_order_release);
  ++round_;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!spin_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) continue;
}

// The work is read only after a claim: a thread that arrives late joins whichever round is on.
void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int offset = 0; offset < size(); ++offset) {
    Run& run = runs_[(thread + offset) % size()];
    for (int task; (task = run.claim(offset > 0)) >= 0; ++finished) call_(work_, task, thread);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  const DefaultArithmetic arithmetic;
  for (uint64_t seen = 0;;) {
    const auto called = [&] { return round_ != seen; };
    const auto spin_until = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin_briefly(called)) {
      if (std::chrono::steady_clock::now() < spin_until) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, called);
      --sleepers_;
    }
    seen = round_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace chairlift
