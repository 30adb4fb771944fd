#include "program.h"

#include <chrono>

#include "require.h"

namespace chairlift {

void Program::record(Op op) {
  ops_.push_back(std::move(op));
  seconds.push_back(0);
  tasks.push_back(0);
}

void Program::begin(const Batch& batch) {
  require(batch.masks.empty(), "masks last only as long as their batch");
  workspace.rows = slots.lay_out(batch);
}

void Program::catch_up() {
  std::lock_guard lock(workspace.device->busy);
  const DefaultArithmetic arithmetic;
  workspace.make_room();
  for (const Op& op : std::exchange(ops_, {})) op();
}

Outcome Program::step(const Batch& batch, bool keep_logits, Turn turn) {
  using Clock = std::chrono::steady_clock;
  std::unique_lock lock(workspace.device->busy);
  const DefaultArithmetic arithmetic;
  workspace.outcome = {{}, 0, keep_logits, {}};
  workspace.products = 0;
  workspace.set_rows(slots.lay_out(batch));
  workspace.threads.most_tasks = 0;
  auto now = Clock::now();
  double longest = 0;  // layers repeat, so the next op is unlikely to take longer
  for (size_t i = 0; i < ops_.size(); ++i) {
    if (turn.next && turn.seconds < longest) {
      lock.unlock();
      turn.seconds = turn.next();
      lock.lock();
      now = Clock::now();
    }
    workspace.check_interrupt();
    ops_[i]();
    const auto before = std::exchange(now, Clock::now());
    tasks[i] = std::exchange(workspace.threads.most_tasks, 0);
    seconds[i] = std::chrono::duration<double>(now - before).count();
    turn.seconds -= seconds[i];
    longest = std::max(longest, seconds[i]);
  }
  return std::move(workspace.outcome);
}

}  // namespace chairlift
