// A model as a list of ops. Python records it once, and every step replays it.
#pragma once

#include <limits>

#include "ops/ops.h"

namespace chairlift {

// A step that would overrun its `seconds` stops between two ops, and leaves the device to others
// while it waits for `next` to give it more.
struct Turn {
  double seconds = std::numeric_limits<double>::infinity();
  std::function<double()> next;
};

class Program {
 public:
  Program(std::shared_ptr<Device> device, int vocabulary, const std::vector<Pool>& pools)
      : workspace(device, vocabulary, pools), slots(vocabulary, {pools.begin(), pools.end()}) {}

  void record(Op op);
  Outcome step(const Batch& batch, bool keep_logits = false, Turn turn = {});

  // For fitting each matrix to its inputs, a step can run while the program is being recorded.
  // `catch_up` runs the ops recorded since it was last called, and drops them.
  void begin(const Batch& batch);
  void catch_up();

  // Makes the step in progress, and every later one, give up at its next op.
  void interrupt() { workspace.interrupted = true; }

  Workspace workspace;
  Slots slots;
  std::vector<double> seconds;  // that each op took in the latest step
  std::vector<int> tasks;       // and the most tasks that it was cut into

 private:
  std::vector<Op> ops_;
};

}  // namespace chairlift
