// A weight matrix in the kernels' own layout.
#pragma once

#include <memory>

#include "device.h"
#include "pages.h"

namespace chairlift {

// One mapping for all of a model's matrices, so that even the small ones lie in huge pages.
struct Arena {
  explicit Arena(size_t bytes) : pages(bytes) {}
  Pages pages;
  size_t used = 0;
};

class Matrix {
 public:
  Matrix(std::shared_ptr<Device> device, std::shared_ptr<Arena> arena, Format format, int outputs,
         int inputs);

  static size_t bytes(Format format, int outputs, int inputs);

  // Packs `count` rows of a checkpoint as the outputs from `first` on, which must start a panel.
  // With `alternate` they take every other half of a strip, as a gated matrix needs.
  void fill(Source source, const char* rows, int first, int count, bool alternate = false);

  const char* panel(int output) const {
    return data_ + output / kPanel * panel_bytes(format, inputs);
  }

  const std::shared_ptr<Device> device;
  const Format format;
  const int outputs, inputs;

 private:
  std::shared_ptr<Arena> arena_;
  char* data_;
};

}  // namespace chairlift
