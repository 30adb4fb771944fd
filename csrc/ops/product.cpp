#include "product.h"

#include "../require.h"

namespace chairlift {

void check_matrix(const Workspace& space, const Weights& matrix, int inputs, int parts) {
  require(matrix && matrix->device == space.device, "the matrix was packed for another device");
  require(matrix->inputs == inputs && (!matrix->parts || matrix->parts == parts),
          "the matrix does not fit its input");
}

Prepared reserve_prepared(Workspace& space, const Matrix& matrix, int rows) {
  const size_t row_stride = prepared_bytes(matrix.format, matrix.inputs);
  const size_t run_stride = odd_lines(rows * row_stride);
  space.activations.reserve(prepared_runs(matrix.format, matrix.inputs) * run_stride);
  return space.prepared = {space.activations.data(), row_stride, run_stride};
}

void prepare_rows(const Reader& in, const Matrix& matrix, int first, int rows) {
  const Prepared prepared = reserve_prepared(in.space, matrix, rows);
  in.space.each_row(rows, [&](int r, int thread) {
    matrix.prepare(in.row(first + r, thread), from_row(prepared, r));
  });
}

// A task is one strip of outputs, or one panel if strips are too few, for a band of a group's rows.
void multiply(Workspace& space, const Product& product, const std::vector<Group>& groups) {
  std::vector<Group> bands;
  for (const auto& [first_output, first_row, rows] : groups) {
    if (rows == 0) continue;
    const int height = round_up(ceil_div(rows, ceil_div(rows, kStripRows)), 12);  // whole tiles
    for (int top = 0; top < rows; top += height)
      bands.push_back({first_output, first_row + top, std::min(height, rows - top)});
  }
  const Matrix& matrix = product.matrix;
  const bool one_panel =
      product.gate == Activation::kNone &&
      (product.outputs < kStrip ||
       ceil_div(product.outputs, kStrip) * int(bands.size()) < 2 * space.threads.size());
  const int width = one_panel ? kPanel : kStrip, strips = ceil_div(product.outputs, width);
  constexpr size_t kSums = kStripRows * kStrip;
  space.strips.reserve(space.threads.size() * kSums * sizeof(float));
  const int tasks = strips * bands.size(), threads = space.threads.size();
  if (tasks == 0) return;
  const auto weights = [&](int task) {
    return matrix.panel(bands[task / strips].first_output + task % strips * width);
  };

  // At the end of its run, a thread fetches what it began the next product with in the last step.
  auto& firsts = space.first_strips;
  const size_t own = space.products++ * threads, following = own + threads;
  firsts.resize(std::max(firsts.size(), following + threads), weights(0));
  for (int thread = 0; thread < threads; ++thread)
    firsts[own + thread] = weights(std::min(space.threads.first_task(thread, tasks), tasks - 1));

  space.threads.run(tasks, [&](int task, int thread) {
    const bool goes_on = space.threads.first_task(thread, tasks) <= task &&
                         task + 1 < space.threads.first_task(thread + 1, tasks);
    const Group& band = bands[task / strips];
    const int column = task % strips * width;
    const size_t offset = band.first_row * product.out_stride +
                          (product.gate == Activation::kNone ? column : column / 2);
    space.kernels.multiply_strip(
        {matrix.format, &matrix.coding, weights(task),
         goes_on ? weights(task + 1) : firsts[following + thread], matrix.stride, one_panel,
         matrix.inputs, from_row(space.prepared, band.first_row), band.rows,
         product.bias ? product.bias + band.first_output + column : nullptr, product.gate,
         product.scale, product.base ? product.base + offset : nullptr, product.out + offset,
         product.out_stride, reinterpret_cast<float*>(space.strips.data()) + thread * kSums,
         product.adapted ? product.adapted + band.first_row : nullptr, column});
  });
}

}  // namespace chairlift
