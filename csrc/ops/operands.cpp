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
      column(input.column),
      width(input.width ? input.width : buffer.width),
      norm_size(input.norm.gain.size()),
      norm{padded(input.norm.gain, norm_size), input.norm.epsilon,
           padded(input.norm.bias, norm_size)},
      activation(input.activation) {
  require(column >= 0 && width > 0 && width <= buffer.width - column, "no such columns");
  require(!norm_size || norm_size == width || (width % norm_size == 0 && norm_size <= kMaxHeadDim),
          "a gain has the wrong length");
  require(activation == Activation::kNone || (!norm_size && activation != Activation::kClamped),
          "an input cannot take this activation");
}

// A buffer's padding may hold another request's NaN, left by an op that used the buffer earlier.
const float* Reader::row(int index, int thread, int scratch) const {
  const int whole = round_up(width, kStrip);
  const float* row = raw(index);
  float* own = space.scratch(thread, scratch);
  if (activation != Activation::kNone) {
    space.kernels.combine({row, activation, nullptr, 1, nullptr, own, width});
    std::fill(own + width, own + whole, 0.f);
    return own;
  }
  if (width < whole) {
    std::fill(std::copy_n(row, width, own), own + whole, 0.f);
    row = own;
  }
  if (!norm_size) return row;
  for (int first = 0; first < width; first += norm_size) {
    if (norm_size == width || norm_size % kPanel == 0) {
      space.kernels.normalise(row + first, norm_size, head_norm(), own + first);
      continue;
    }
    float head[kMaxHeadDim] = {};
    std::copy_n(row + first, norm_size, head);
    space.kernels.normalise(head, norm_size, head_norm(), head);
    std::copy_n(head, norm_size, own + first);
  }
  return own;
}

Writer::Writer(Workspace& space, const Output& output)
    : kernels(space.kernels),
      buffer(space.buffer(output.buffer)),
      base(output.base == -1 ? nullptr : &space.buffer(output.base)),
      scale(output.scale) {
  require(!base || base->width == buffer.width, "a sum needs buffers of equal width");
}

void Writer::write(int row, const float* result, Activation activation, const float* factor) const {
  kernels.combine({result, activation, factor, scale, base ? base->row(row) : nullptr,
                   buffer.row(row), buffer.width});
}

}  // namespace chairlift
