// An op's input and output once they have been checked.
#pragma once

#include "ops.h"

namespace chairlift {

// Checks an optional vector's length, and pads it as the kernels expect.
Floats padded(Floats values, int width);

inline const float* or_null(const Floats& values) {
  return values.empty() ? nullptr : values.data();
}

struct Reader {
  Reader(Workspace& space, const Input& input);

  float* raw(int index) const { return buffer.row(index) + column; }
  Norm head_norm() const { return {or_null(norm.gain), norm.epsilon, or_null(norm.bias)}; }

  // Normalised or activated, and zero up to a whole strip. It may lie in one of the thread's
  // scratch rows.
  const float* row(int index, int thread, int scratch = 0) const;

  Workspace& space;
  const Buffer& buffer;
  const int column, width;
  const int norm_size;  // or 0
  const NormWeights norm;
  const Activation activation;
};

struct Writer {
  Writer(Workspace& space, const Output& output);

  void write(int row, const float* result, Activation = Activation::kNone,
             const float* factor = nullptr) const;

  const Kernels& kernels;
  const Buffer& buffer;
  const Buffer* base;
  const float scale;
};

}  // namespace chairlift
