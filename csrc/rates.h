// This machine's bandwidth and peak: the best of several tries, since a neighbour only slows one.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>

#include "device.h"
#include "pages.h"

namespace chairlift {

// `work(task)` returns how much it did.
template <class Work>
double best_rate(Device& device, Work work) {
  std::lock_guard lock(device.busy);
  double best = 0;
  for (int attempt = 0; attempt < 7; ++attempt) {
    std::atomic<uint64_t> done{0};
    const auto start = std::chrono::steady_clock::now();
    device.threads.run(device.threads.size(), [&](int task, int) { done += uint64_t(work(task)); });
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, done / taken.count());
  }
  return best;
}

inline double read_rate(Device& device) {
  const Pages pages(size_t{1} << 30);
  std::memset(pages.data(), 1, pages.size());
  const size_t share = pages.size() / device.threads.size();
  return best_rate(device, [&](int task) {
    device.kernels.read_through(pages.data() + task * share, share);
    return share;
  });
}

inline double multiply_rate(Device& device, Format format) {
  return best_rate(device, [&](int) { return device.kernels.multiply_only(format, 10'000'000); });
}

}  // namespace chairlift
