#include "operands.h"

#include "../require.h"

namespace chairlift {

Floats padded(Floats values, int width) {
  require(values.empty() || int(values.size()) == width, "a gain or bias has the wrong length");
  if (!values.empty()) values.resize(round_up(width, kStrip));
  return values;
}

Reader::Reader(Workspace& space, const Input& input)
    : space(space),
      buffer(space.buffer(input.buffer)),
      norm{padded(input.norm.gain, buffer.width), input.norm.epsilon} {}

// A buffer's padding may hold another request's NaN, left by an op that used the buffer earlier.
const float* Reader::row(int index, int thread) const {
  const int width = buffer.width, whole = round_up(width, kStrip);
  const float* row = buffer.row(index);
  float* own = space.scratch(thread);
  if (width < whole) {
    std::fill(std::copy_n(row, width, own), own + whole, 0.f);
    row = own;
  }
  if (norm.gain.empty()) return row;
  space.kernels.normalise(row, width, {norm.gain.data(), norm.epsilon}, own);
  return own;
}

Writer::Writer(Workspace& space, const Output& output)
    : buffer(space.buffer(output.buffer)),
      base(output.base == -1 ? nullptr : &space.buffer(output.base)),
      scale(output.scale) {
  require(!base || base->width == buffer.width, "a sum needs buffers of equal width");
}

void Writer::write(int row, const float* result) const {
  const float *term = base ? base->row(row) : nullptr, factor = scale;
  float* out = buffer.row(row);
  for (int i = 0, width = buffer.width; i < width; ++i)
    out[i] = term ? term[i] + result[i] * factor : result[i] * factor;
}

void check_matrix(const Workspace& space, const Weights& matrix, int inputs) {
  require(matrix && matrix->device == space.device, "the matrix was packed for another device");
  require(matrix->inputs == inputs, "the matrix does not fit its input");
}

size_t reserve_prepared(Workspace& space, const Matrix& matrix, int rows) {
  const size_t stride = prepared_bytes(matrix.format, matrix.inputs);
  space.prepared.reserve(rows * stride);
  return stride;
}

void prepare_rows(const Reader& in, const Matrix& matrix, int first, int rows) {
  Workspace& space = in.space;
  const size_t stride = reserve_prepared(space, matrix, rows);
  space.each_row(rows, [&](int r, int thread) {
    space.kernels.prepare(matrix.format, in.row(first + r, thread), matrix.inputs,
                          space.prepared.data() + r * stride);
  });
}

// A task is one strip of outputs for a band of one group's rows.
void multiply(Workspace& space, const Product& product, const std::vector<Group>& groups) {
  std::vector<Group> bands;
  for (const auto& [first_output, first_row, rows] : groups) {
    if (rows == 0) continue;
    const int height = round_up(ceil_div(rows, ceil_div(rows, kStripRows)), 12);  // whole tiles
    for (int top = 0; top < rows; top += height)
      bands.push_back({first_output, first_row + top, std::min(height, rows - top)});
  }
  const Matrix& matrix = product.matrix;
  const size_t stride = prepared_bytes(matrix.format, matrix.inputs);
  const int strips = ceil_div(product.outputs, kStrip);
  space.pool.run(strips * bands.size(), [&](int task, int) {
    const Group& band = bands[task / strips];
    const int column = task % strips * kStrip;
    const size_t offset = band.first_row * product.out_stride +
                          (product.gate == Activation::kNone ? column : column / 2);
    space.kernels.multiply_strip(
        {matrix.format, matrix.panel(band.first_output + column),
         panel_bytes(matrix.format, matrix.inputs), matrix.inputs,
         space.prepared.data() + band.first_row * stride, stride, band.rows,
         product.bias ? product.bias + column : nullptr, product.gate, product.scale,
         product.base ? product.base + offset : nullptr, product.out + offset, product.out_stride});
  });
}

}  // namespace chairlift
