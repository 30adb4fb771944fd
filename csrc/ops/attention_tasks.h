// Cuts one layer's attention into tasks, the same for every KV head.
//
// A prompt's chunk has queries enough to be cut among them. A decode has few, so it is cut into its
// spans, which are merged afterwards. Decodes with a common prefix read its spans together.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "../workspace.h"
#include "ops.h"

namespace chairlift {

class AttentionTasks {
 public:
  static constexpr int kQueries = 48;  // in a task, unless one token has more

  struct Task {
    int first_span, end_span;
    bool partial;
    int count = 0;
    int rows[kQueries];
  };

  // The spans that a row has partial results for, and how many come before its own.
  struct Split {
    int first = 0, spans = 0, place = 0;
  };

  struct Merge {
    int row, first_head, end_head;
  };

  // `group` query heads share a KV head, and a row's partial results take `bytes` for each span.
  AttentionTasks(const std::vector<Row>& rows, const State& state, const KvLayer& layer, int group,
                 int threads, size_t bytes)
      : splits(rows.size()),
        rows_(rows),
        causal_(layer.causal),
        two_way_(layer.two_way),
        table_(state.group),
        window_(layer.causal ? state.pool.window : layer.reach),
        most_(std::max(kQueries / group, 1)) {
    for (size_t top = 0; top < rows.size(); top += rows[top].length) {
      const int length = rows[top].length, spans = end_span(top + length - 1) - first_span(top);
      const bool room = (partials + size_t(length) * spans) * bytes <= kMostPartialBytes;
      if (causal_ && length <= most_ && spans > 1 && room)
        cut_by_spans(top, length);
      else
        cut_by_queries(top, length, threads);
    }
  }

  int first_seen(int row) const { return std::max(rows_[row].position + 1 - window_, 0); }

  int last_seen(int row) const {
    const Row& own = rows_[row];
    if (two_way_ && own.tile) return std::max(own.position, own.tile->last_seen);
    return own.position + (causal_ ? 0 : std::min(own.length - own.index, window_) - 1);
  }

  // A long context has megabytes of partial results, too many for one thread to gather.
  std::vector<Merge> merges(int heads) const {
    std::vector<Merge> list;
    for (int r = 0; r < int(splits.size()); ++r) {
      if (!splits[r].spans) continue;
      const int each = ceil_div(kMergedPartials, splits[r].spans);
      for (int first = 0; first < heads; first += each)
        list.push_back({r, first, std::min(first + each, heads)});
    }
    return list;
  }

  std::vector<Task> tasks;
  std::vector<Split> splits;  // for each row
  int partials = 0;

 private:
  static constexpr size_t kMostPartialBytes = 32 << 20;
  static constexpr int kMergedPartials = 128;  // in a task: fewer would not repay waking a thread

  int first_span(int row) const { return first_seen(row) / kSpan; }
  int end_span(int row) const { return last_seen(row) / kSpan + 1; }

  // Even a short chunk is cut for every thread: five KV heads alone would keep two unevenly busy.
  void cut_by_queries(int top, int length, int threads) {
    const int size = std::min(most_, round_up(ceil_div(length, threads), 2));
    for (int first = top; first < top + length; first += size) {
      const int end = std::min(first + size, top + length);
      Task& task = tasks.emplace_back(Task{first_span(first), end_span(end - 1), false, 0, {}});
      for (int r = first; r < end; ++r) task.rows[task.count++] = r;
    }
  }

  void cut_by_spans(int top, int length) {
    for (int r = top; r < top + length; ++r) {
      splits[r] = {first_span(r), end_span(r) - first_span(r), partials};
      partials += splits[r].spans;
    }
    for (int span = first_span(top); span < end_span(top + length - 1); ++span) {
      Task& task = task_for(rows_[top], span);
      for (int r = top; r < top + length; ++r)
        if (first_span(r) <= span && span < end_span(r)) task.rows[task.count++] = r;
    }
  }

  // Sequences that hold the same block have the same tokens up to its end, and so the same KV.
  // Only one of them is read, which has to hold the whole span.
  Task& task_for(const Row& top, int span) {
    if (const int end = (span + 1) * kSpan;
        end <= top.position && span * kSpan > top.position - window_) {
      const auto [entry, fresh] =
          sharing_.try_emplace(top.slot->tables[table_][end / kBlock - 1], 0);
      Task* shared = fresh ? nullptr : &tasks[entry->second];
      if (shared && shared->first_span == span && shared->count + top.length <= most_)
        return *shared;
      entry->second = tasks.size();
    }
    return tasks.emplace_back(Task{span, span + 1, true, 0, {}});
  }

  const std::vector<Row>& rows_;
  const bool causal_, two_way_;
  const int table_, window_, most_;              // rows in a task
  std::unordered_map<int32_t, size_t> sharing_;  // a span's latest task, by its last block
};

}  // namespace chairlift
