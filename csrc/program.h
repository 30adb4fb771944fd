// A model as a list of ops. Python records it once, and every step replays it.
#pragma once

#include <optional>

#include "ops/ops.h"

namespace chairlift {

class Program {
 public:
  Program(std::shared_ptr<Device> device, int vocabulary, const std::vector<Pool>& pools)
      : workspace(device, vocabulary, pools), slots(vocabulary, {pools.begin(), pools.end()}) {}

  void record(Op op);

  // A whole step.
  Outcome step(Batch batch, bool keep_logits = false);

  // A step in parts, so that other programs can use the device in between. `resume` runs at least
  // one op, and gives nothing if it stopped because the next might overrun `budget` seconds.
  void begin(Batch batch, bool keep_logits = false);
  std::optional<Outcome> resume(double budget);

  // A tower's step: one chunk, a band of a tile's rows, through the ops from `first` up to `end`.
  Outcome band(Batch batch, size_t first, size_t end);

  // For fitting each matrix to its inputs, a step can begin while the program is being recorded.
  // This runs the ops recorded since it was last called, and drops them.
  void catch_up();

  // Makes the step in progress, and every later one, give up at its next op.
  void interrupt() { workspace.interrupted = true; }

  Workspace workspace;
  Slots slots;
  std::vector<double> seconds;  // that each op took in the latest step
  std::vector<int> tasks;       // and the most tasks that it was cut into

 private:
  static constexpr size_t kNoStep = -1;

  std::vector<Op> ops_;

  // Of the step in progress.
  Batch batch_;  // which its rows point into
  size_t next_op_ = kNoStep;
  double longest_op_ = 0;  // in seconds. Layers repeat, so the next is unlikely to take longer
};

}  // namespace chairlift
