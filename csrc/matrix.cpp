#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace chairlift {

size_t Matrix::bytes(Format format, int outputs, int inputs, Coding coding) {
  require(outputs > 0 && inputs > 0 && outputs <= 1 << 22 && inputs <= 1 << 17,
          "a matrix has up to 4,194,304 outputs and 131,072 inputs");
  const size_t panels = round_up(outputs, kStrip) / kPanel;
  if (format != Format::kCoded) return panels * panel_bytes(format, inputs);
  require(coding.bits > 0 && coding.bits <= 8 && (coding.group == 16 || coding.group == 32),
          "codes have up to 8 bits, in groups of 16 or 32");
  return panels * coded_bytes(coding, inputs);
}

size_t Matrix::row_bytes(Source source) const {
  require((source == Source::kPacked) == (format == Format::kCoded), "only coded rows come packed");
  return source == Source::kPacked ? stride / kPanel
                                   : size_t(inputs) * (source == Source::kFloat32 ? 4 : 2);
}

Matrix::Matrix(std::shared_ptr<Device> device, std::shared_ptr<Arena> arena, Format format,
               int outputs, int inputs, Coding coding)
    : device(device),
      format(format),
      outputs(outputs),
      inputs(inputs),
      coding(coding),
      stride(bytes(format, 1, inputs, coding) / (kStrip / kPanel)),
      arena_(arena) {
  const size_t size = bytes(format, outputs, inputs, coding);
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
  const size_t size = row_bytes(source);
  std::lock_guard lock(device->busy);
  const DefaultArithmetic arithmetic;
  device->threads.run(ceil_div(count, kPanel), [&](int task, int) {
    const int row = task * kPanel, lanes = std::min(kPanel, count - row);
    const char* from = rows + row * size;
    char* to = const_cast<char*>(panel(first + place(row)));
    if (source != Source::kPacked)
      return device->kernels.pack(format, source, from, lanes, inputs, to);
    for (size_t at = 0; at < size; at += 4)
      for (int lane = 0; lane < lanes; ++lane)
        std::memcpy(to + at * kPanel + 4 * lane, from + lane * size + at, 4);
  });
}

}  // namespace chairlift
