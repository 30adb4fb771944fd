#include "program.h"

#include <chrono>
#include <limits>

#include "require.h"

namespace chairlift {

void Program::record(Op op) {
  ops_.push_back(std::move(op));
  seconds.push_back(0);
  tasks.push_back(0);
}

Outcome Program::step(Batch batch, bool keep_logits) {
  begin(std::move(batch), keep_logits);
  return *resume(std::numeric_limits<double>::infinity());
}

void Program::begin(Batch batch, bool keep_logits) {
  std::lock_guard lock(workspace.device->busy);
  const DefaultArithmetic arithmetic;
  next_op_ = kNoStep;  // so that nothing can be resumed if the batch is refused
  batch_ = std::move(batch);
  workspace.outcome = {{}, 0, keep_logits, {}};
  workspace.products = 0;
  workspace.set_rows(slots.lay_out(batch_));
  next_op_ = 0;
  longest_op_ = 0;
}

std::optional<Outcome> Program::resume(double budget) {
  using Clock = std::chrono::steady_clock;
  require(next_op_ != kNoStep, "no step is in progress");
  std::lock_guard lock(workspace.device->busy);
  const DefaultArithmetic arithmetic;
  workspace.threads.most_tasks = 0;
  auto now = Clock::now();
  while (next_op_ < ops_.size()) {
    const size_t op = next_op_++;
    workspace.check_interrupt();
    ops_[op]();
    const auto before = std::exchange(now, Clock::now());
    tasks[op] = std::exchange(workspace.threads.most_tasks, 0);
    seconds[op] = std::chrono::duration<double>(now - before).count();
    budget -= seconds[op];
    longest_op_ = std::max(longest_op_, seconds[op]);
    if (budget < longest_op_ && next_op_ < ops_.size()) return std::nullopt;
  }
  next_op_ = kNoStep;
  return std::move(workspace.outcome);
}

Outcome Program::band(Batch batch, size_t first, size_t end) {
  require(batch.lengths.size() == 1 && end <= ops_.size(), "a band is one chunk, in known ops");
  begin(std::move(batch));
  std::lock_guard lock(workspace.device->busy);
  const DefaultArithmetic arithmetic;
  next_op_ = kNoStep;
  workspace.set_band(batch_.starts[0], batch_.lengths[0]);
  for (size_t op = first; op < end; ++op) ops_[op]();
  workspace.set_band(0, 0);
  return std::move(workspace.outcome);
}

void Program::catch_up() {
  std::lock_guard lock(workspace.device->busy);
  const DefaultArithmetic arithmetic;
  workspace.make_room();
  for (const Op& op : std::exchange(ops_, {})) op();
}

}  // namespace chairlift
