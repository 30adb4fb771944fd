// What a program's ops share: buffers for activations, the cache, and the step in progress.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>

#include "batch.h"
#include "device.h"
#include "pages.h"

namespace chairlift {

using Floats = std::vector<float>;

// A row of floats for each row of the step.
struct Buffer {
  explicit Buffer(int width) : width(width), stride(round_up(width, kStrip) + kPanel) {}

  void reserve(size_t rows) { pages.reserve(rows * stride * sizeof(float)); }
  float* row(int index) const {
    return reinterpret_cast<float*>(pages.data()) + (top + index) * stride;
  }

  int width;
  size_t stride;  // an odd number of lines, which spreads rows over cache sets
  Pages pages;
  // One that outlasts a band has rows for a whole tile, and the band's own begin at `top`.
  size_t kept_rows = 0, top = 0;
};

struct Rope {
  Floats frequencies;
  float amplitude;
  Ids axes;       // for each pair the coordinate that turns it, or none for the position
  Floats angles;  // of this step's rows
};

// The blocks of one group of layers.
struct Pool : Layers {
  Pool(int blocks, size_t block_bytes, int window, bool recurrent);  // a `window` of 0 is none

  size_t block_bytes;
};

// Where an op's state lies in each block of a group.
struct Place {
  int group;
  size_t offset;
};

struct State {
  char* base;
  const Pool& pool;
  int group;
};

class Workspace {
 public:
  Workspace(std::shared_ptr<Device> device, int vocabulary, std::vector<Pool> pools);

  // While recording.
  int add_buffer(int width);
  int add_rope(Floats frequencies, float amplitude, Ids axes = {});
  void keep(int buffer, int rows);
  const Buffer& buffer(int id) const;
  const Rope& rope(int id) const;
  State state(Place place, size_t bytes, bool recurrent) const;

  // While replaying.
  void set_band(int top, int count);
  void set_rows(std::vector<Row> step_rows);
  void make_room();  // for the same rows, in the buffers and ropes that were added since
  void check_interrupt() const;
  // Each thread has two rows, as wide as any buffer.
  float* scratch(int thread, int which = 0) { return scratch_[2 * thread + which].data(); }

  // Calls work(row, thread), a few rows to a task.
  template <class Work>
  void each_row(int count, const Work& work) {
    constexpr int kRows = 4;
    threads.run(ceil_div(count, kRows), [&](int task, int thread) {
      for (int r = task * kRows; r < std::min(count, (task + 1) * kRows); ++r) work(r, thread);
    });
  }

  const std::shared_ptr<Device> device;
  const Kernels& kernels;
  ThreadPool& threads;
  const int vocabulary;
  const std::vector<Pool> groups;
  std::vector<Pages> caches;  // for each group

  std::vector<Row> rows;
  bool rows_dropped = false;  // by an op recorded so far
  int merged_run = 0;         // likewise: how many became one
  size_t rows_before_merge = 0;
  Outcome outcome;
  // Where each thread's weights began, for each product of this step or else of an earlier one.
  std::vector<const char*> first_strips;
  size_t products = 0;                   // so far in this step
  Pages activations, strips, temporary;  // hold nothing from one op to the next
  Prepared prepared = {};                // where the latest product's rows lie in `activations`
  std::atomic<bool> interrupted{false};

 private:
  std::deque<Buffer> buffers_;  // ops refer to their items
  std::deque<Rope> ropes_;
  std::vector<Floats> scratch_;
};

}  // namespace chairlift
