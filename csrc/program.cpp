#include "program.h"

#include <chrono>

namespace chairlift {

void Program::record(Op op) {
  ops_.push_back(std::move(op));
  seconds.push_back(0);
  tasks.push_back(0);
}

Outcome Program::step(const Batch& batch, bool keep_logits) {
  using Clock = std::chrono::steady_clock;
  std::lock_guard lock(workspace.device->busy);
  workspace.outcome = {{}, 0, keep_logits, {}};
  workspace.products = 0;
  workspace.set_rows(slots.lay_out(batch));
  workspace.pool.most_tasks = 0;
  auto now = Clock::now();
  for (size_t i = 0; i < ops_.size(); ++i) {
    workspace.check_interrupt();
    ops_[i]();
    const auto before = std::exchange(now, Clock::now());
    tasks[i] = std::exchange(workspace.pool.most_tasks, 0);
    seconds[i] = std::chrono::duration<double>(now - before).count();
  }
  return std::move(workspace.outcome);
}

}  // namespace chairlift
