// The end of a step for a model that gives each text a vector.
#include "../require.h"
#include "operands.h"

namespace chairlift {
namespace {

// Into the first of the rows, in ascending order.
void reduce(const Buffer& buffer, Pooling how, int first, int end) {
  float* __restrict out = buffer.row(first);
  for (int r = first + 1; r < end; ++r) {
    const float* __restrict row = buffer.row(r);
    for (int i = 0; i < buffer.width; ++i)
      out[i] = how == Pooling::kMean ? out[i] + row[i] : std::max(out[i], row[i]);
  }
  for (int i = 0; how == Pooling::kMean && i < buffer.width; ++i) out[i] /= end - first;
}

}  // namespace

Op pool_rows(Workspace& space, std::vector<int> ids, Pooling how, bool second_part) {
  std::vector<const Buffer*> buffers;
  for (int id : ids) buffers.push_back(&space.buffer(id));
  space.rows_dropped = true;
  return [=, &space] {
    std::vector<std::pair<int, int>> runs;
    for (size_t top = 0, end; top < space.rows.size(); top = end) {
      end = top + space.rows[top].length;
      size_t first = how == Pooling::kLast ? end - 1 : top;
      while (second_part && first + 1 < end && !space.rows[first].in_second_part()) ++first;
      if (space.rows[end - 1].output >= 0)
        runs.emplace_back(first, how == Pooling::kFirst ? first + 1 : end);
    }
    space.threads.run(runs.size(), [&](int i, int) {
      for (const Buffer* buffer : buffers) reduce(*buffer, how, runs[i].first, runs[i].second);
    });
    std::vector<Row> kept;
    for (const auto& run : runs) {
      for (const Buffer* buffer : buffers)
        if (int(kept.size()) != run.first)
          std::copy_n(buffer->row(run.first), buffer->width, buffer->row(kept.size()));
      Row& row = kept.emplace_back(space.rows[run.first]);
      row.index = 0, row.length = 1;
    }
    space.set_rows(std::move(kept));
  };
}

Op vectors(Workspace& space, Input input) {
  const Reader in(space, input);
  require(space.rows_dropped, "the vectors follow pool_rows");
  return [=, &space] {
    for (size_t r = 0; r < space.rows.size(); ++r)
      std::copy_n(in.row(r, 0), in.width, std::back_inserter(space.outcome.floats));
  };
}

}  // namespace chairlift
