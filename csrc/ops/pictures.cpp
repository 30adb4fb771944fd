// The ops that only towers need, and the one that brings their features into a model.
#include "../require.h"
#include "operands.h"

namespace chairlift {

Op features(Workspace& space, std::optional<Input> input, int column, bool adds, int out) {
  const Buffer& buffer = space.buffer(out);
  const auto in = input ? std::make_shared<Reader>(space, *input) : nullptr;
  require(column >= 0 && (in ? in->width == buffer.width : !adds),
          "features take the place of an input as wide, or are added to one");
  return [=, &space, &buffer] {
    const int width = buffer.width;
    for (const Row& row : space.rows)
      require(row.tile ? column <= row.tile->width - width : bool(in), "a row lacks features");
    space.each_row(space.rows.size(), [&](int r, int thread) {
      const Row& row = space.rows[r];
      float* result = buffer.row(r);
      std::copy_n(row.tile && !adds ? row.features + column : in->row(r, thread), width, result);
      for (int i = 0; row.tile && adds && i < width; ++i) result[i] += row.features[column + i];
    });
  };
}

Op merge_rows(Workspace& space, int run) {
  require(run > 0 && !space.rows_dropped, "rows are merged once, in runs of one or more");
  space.rows_dropped = true;
  space.merged_run = run;
  return [=, &space] {
    require(space.rows.size() % run == 0, "a band has whole runs");
    space.rows.erase(space.rows.begin() + space.rows.size() / run, space.rows.end());
    space.rows_before_merge = space.rows.size() * run;
  };
}

Op merge(Workspace& space, Input input, int run, bool mean, int out) {
  const Reader in(space, input);
  const Buffer& buffer = space.buffer(out);
  require(run == space.merged_run && out != input.buffer &&
              buffer.width == int64_t{in.width} * (mean ? 1 : run),
          "a merge follows merge_rows, and needs an output of its own that fits");
  return [=, &space, &buffer] {
    require(space.rows.size() * run <= space.rows_before_merge, "the rows were not merged");
    const int width = in.width;
    space.each_row(space.rows.size(), [&](int r, int thread) {
      float* result = buffer.row(r);
      for (int part = 0; part < run; ++part) {
        const float* row = in.row(r * run + part, thread);
        if (mean && part)
          for (int i = 0; i < width; ++i) result[i] += row[i];
        else
          std::copy_n(row, width, result + part * width);
      }
      for (int i = 0; mean && i < width; ++i) result[i] /= run;
    });
  };
}

Op concat(Workspace& space, Input first, Input second, int out) {
  const Reader a(space, first), b(space, second);
  const Buffer& buffer = space.buffer(out);
  require(buffer.width == a.width + b.width, "the output is as wide as both inputs");
  return [=, &space, &buffer] {
    space.each_row(space.rows.size(), [&](int r, int thread) {
      std::copy_n(a.row(r, thread), a.width, buffer.row(r));
      std::copy_n(b.row(r, thread), b.width, buffer.row(r) + a.width);
    });
  };
}

Op clamp(Workspace& space, Input input, float low, float high, int out) {
  const Reader in(space, input);
  const Buffer& buffer = space.buffer(out);
  require(buffer.width == in.width, "an elementwise op needs buffers of equal width");
  return [=, &space, &buffer] {
    space.each_row(space.rows.size(), [&, low, high](int r, int thread) {
      const float* row = in.row(r, thread);
      std::transform(row, row + in.width, buffer.row(r),
                     [=](float x) { return std::min(std::max(x, low), high); });
    });
  };
}

}  // namespace chairlift
