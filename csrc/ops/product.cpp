#include "product.h"

#include "../require.h"

namespace chairlift {

void check_matrix(const Workspace& space, const Weights& matrix, int inputs, int parts) {
  require(matrix && matrix->device == space.device, "the matrix was packed for another device");
  require(matrix->inputs == inputs && (!matrix->parts || matrix->parts == parts),
          "the matrix does not fit its input");
}

size_t reserve_prepared(Workspace& space, const Matrix& matrix, int rows) {
  const size_t stride = matrix.prepared_bytes();
  space.prepared.reserve(rows * stride);
  return stride;
}

void prepare_rows(const Reader& in, const Matrix& matrix, int first, int rows) {
  Workspace& space = in.space;
  const size_t stride = reserve_prepared(space, matrix, rows);
  space.each_row(rows, [&](int r, int thread) {
    matrix.prepare(in.row(first + r, thread), space.prepared.data() + r * stride);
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
  const size_t stride = matrix.prepared_bytes();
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
         matrix.inputs, space.prepared.data() + band.first_row * stride, stride, band.rows,
         product.bias ? product.bias + band.first_output + column : nullptr, product.gate,
         product.scale, product.base ? product.base + offset : nullptr, product.out + offset,
         product.out_stride, reinterpret_cast<float*>(space.strips.data()) + thread * kSums,
         product.adapted ? product.adapted + band.first_row : nullptr, column});
  });
}

}  // namespace chairlift
