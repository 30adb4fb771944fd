#include "matrix.h"

#include <algorithm>

#include "require.h"

namespace chairlift {

size_t Matrix::bytes(Format format, int outputs, int inputs) {
  require(outputs > 0 && inputs > 0 && outputs <= 1 << 22 && inputs <= 1 << 17,
          "a matrix has up to 4,194,304 outputs and 131,072 inputs");
  return round_up(outputs, kStrip) / kPanel * panel_bytes(format, inputs);
}

Matrix::Matrix(std::shared_ptr<Device> device, std::shared_ptr<Arena> arena, Format format,
               int outputs, int inputs)
    : device(device), format(format), outputs(outputs), inputs(inputs), arena_(arena) {
  const size_t size = bytes(format, outputs, inputs);
  require(size <= arena->size - arena->used, "the arena is too small for this matrix");
  data_ = arena->data + arena->used;
  arena->used += size;
}

void Matrix::fill(Source source, const char* rows, int first, int count, bool alternate) {
  const auto place = [&](int row) { return row + (alternate ? row - row % (kStrip / 2) : 0); };
  require(first >= 0 && first % kPanel == 0 && count > 0 && count <= outputs &&
              place(count - 1) < outputs - first,
          "rows must start a panel and lie within the matrix");
  require(!arena_->owner, "the matrix is packed already");
  const size_t row_bytes = size_t(inputs) * (source == Source::kFloat32 ? 4 : 2);
  std::lock_guard lock(device->busy);
  device->pool.run(ceil_div(count, kPanel), [&](int task, int) {
    const int row = task * kPanel;
    device->kernels.pack(format, source, rows + row * row_bytes, std::min(kPanel, count - row),
                         inputs, const_cast<char*>(panel(first + place(row))));
  });
}

}  // namespace chairlift
