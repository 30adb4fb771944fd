// A weight matrix in the kernels' own layout.
#pragma once

#include <memory>

#include "device.h"
#include "pages.h"

namespace chairlift {

// One mapping for all of a model's matrices, so that even the small ones lie in huge pages.
struct Arena {
  explicit Arena(size_t bytes) : pages(bytes), data(pages.data()), size(bytes) {}

  // Matrices that an earlier arena was filled with, in the same order. `owner` keeps them alive.
  Arena(const char* packed, size_t bytes, std::shared_ptr<void> owner)
      : data(const_cast<char*>(packed)), size(bytes), owner(std::move(owner)) {}

  char* take(size_t bytes);  // in whole lines

  Pages pages;
  char* const data;
  const size_t size;
  const std::shared_ptr<void> owner;
  size_t used = 0;
};

class Feedback;

// Integer weights can be balanced: each input is multiplied by a gain, and its weights are divided
// by it. The outputs are cut into `parts` equal runs with gains of their own, or there are none.
class Matrix {
 public:
  Matrix(std::shared_ptr<Device> device, std::shared_ptr<Arena> arena, Format format, int outputs,
         int inputs, Coding coding = {}, int parts = 0);

  static size_t bytes(Format format, int outputs, int inputs, Coding coding = {}, int parts = 0);

  // A row of gains for each part, which are 1 until then. The matrix has to be filled afterwards.
  void balance(const float* gains);

  // Packs `count` rows of a checkpoint as the outputs from `first` on, which must start a panel.
  // With `alternate` they take every other half of a strip, as a gated matrix needs. Coded rows
  // come packed, as the words that each has in its panel.
  void fill(Source source, const char* rows, int first, int count, bool alternate = false,
            const Feedback* feedback = nullptr);

  size_t row_bytes(Source source) const;
  const char* panel(int output) const { return data_ + output / kPanel * stride; }
  const float* gains(int output = 0) const;  // or null
  void prepare(const float* row, Prepared out, int output = 0) const {
    device->kernels.prepare(format, row, gains(output), inputs, out);
  }

  const std::shared_ptr<Device> device;
  const Format format;
  const int outputs, inputs, parts;
  const Coding coding;
  const size_t stride;  // of a panel

 private:
  std::shared_ptr<Arena> arena_;
  float* gains_;
  char* data_;
};

}  // namespace chairlift
