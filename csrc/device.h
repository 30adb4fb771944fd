// The processor as the model sees it: one instruction set's kernels, and the threads that run them.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "kernels.h"
#include "thread_pool.h"

namespace chairlift {

// The instruction sets that this build has and this processor runs, best first.
std::vector<std::string> supported_isas();

// Whether the paired tile is the faster one here. It needs AVX-512, and gives the plain tile's
// bits.
bool gains_from_pairs();

struct Device {
  Device(const std::string& isa, int threads, bool paired = gains_from_pairs());
  Device(const Kernels& kernels, int threads) : kernels(kernels), threads(threads) {}

  const Kernels& kernels;
  ThreadPool threads;
  std::mutex busy;  // held for the whole of any call that uses the threads
};

}  // namespace chairlift
