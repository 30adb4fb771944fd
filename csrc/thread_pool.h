// Runs numbered tasks on a few threads, hundreds of times a step.
//
// Each thread starts on its own run of neighbouring tasks, so that it streams through memory, and
// then steals from the far end of the others' runs. The caller waits for tasks, not for threads:
// one that the system has put aside delays nobody unless it is inside a task.
#pragma once

#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace chairlift {

// Another library may have told a thread to flush denormals, which would change that thread's bits.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool() { stop(); }

  int size() const { return static_cast<int>(runs_.size()); }

  // Where a thread's own run of tasks begins.
  int first_task(int thread, int tasks) const {
    return (int64_t{thread} * tasks + size() - 1) / size();
  }

  // Calls work(task, thread) for every task. The caller is thread 0. `work` must not throw.
  template <class Work>
  void run(int tasks, const Work& work) {
    if (tasks > most_tasks) most_tasks = tasks;
    if (tasks <= 1 || size() == 1) {
      for (int task = 0; task < tasks; ++task) work(task, 0);
      return;
    }
    work_ = &work;
    call_ = [](const void* erased, int task, int thread) {
      (*static_cast<const Work*>(erased))(task, thread);
    };
    share(tasks);
  }

  int most_tasks = 0;  // in one run, since the caller last reset this

 private:
  struct alignas(64) Run {
    std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
    int claim(bool from_end);
  };

  void share(int tasks);
  void drain(int thread);
  void serve(int thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  const void* work_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> round_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace chairlift
