#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "require.h"
#include "statistics.h"

namespace chairlift {

char* Arena::take(size_t bytes) {
  const size_t lines = bytes / kLine + (bytes % kLine > 0);
  require(lines <= (size - used) / kLine, "the arena is too small for this matrix");
  return data + std::exchange(used, used + lines * kLine);
}

size_t Matrix::bytes(Format format, int outputs, int inputs, Coding coding, int parts) {
  require(outputs > 0 && inputs > 0 && outputs <= 1 << 22 && inputs <= 1 << 17,
          "a matrix has up to 4,194,304 outputs and 131,072 inputs");
  const size_t panels = round_up(outputs, kStrip) / kPanel;
  require(!parts ||
              (parts > 0 && panels % parts == 0 && (format == Format::kInt8 || is_narrow(format))),
          "only integer weights are balanced, in parts of whole panels");
  const size_t gains = size_t(parts) * round_up(inputs, kStrip) * sizeof(float);
  if (format != Format::kCoded) return gains + panels * panel_bytes(format, inputs);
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
               int outputs, int inputs, Coding coding, int parts)
    : device(device),
      format(format),
      outputs(outputs),
      inputs(inputs),
      parts(parts),
      coding(coding),
      stride(bytes(format, 1, inputs, coding) / (kStrip / kPanel)),
      arena_(arena) {
  char* memory = arena->take(bytes(format, outputs, inputs, coding, parts));
  const size_t count = size_t(parts) * round_up(inputs, kStrip);
  gains_ = reinterpret_cast<float*>(memory);
  data_ = memory + count * sizeof(float);
  if (!arena->owner) std::fill_n(gains_, count, 1.f);
}

const float* Matrix::gains(int output) const {
  if (!parts) return nullptr;
  return gains_ + size_t(output / (round_up(outputs, kStrip) / parts)) * round_up(inputs, kStrip);
}

void Matrix::balance(const float* gains) {
  require(!arena_->owner, "the matrix is packed already");
  for (size_t part = 0; part < size_t(parts); ++part)
    std::copy_n(gains + part * inputs, inputs, gains_ + part * round_up(inputs, kStrip));
}

void Matrix::fill(Source source, const char* rows, int first, int count, bool alternate,
                  const Feedback* feedback) {
  const auto place = [&](int row) { return row + (alternate ? row - row % (kStrip / 2) : 0); };
  require(first >= 0 && first % kPanel == 0 && count > 0 && count <= outputs &&
              place(count - 1) < outputs - first,
          "rows must start a panel and lie within the matrix");
  require(!arena_->owner, "the matrix is packed already");
  require(!feedback || feedback->inputs == inputs, "the feedback is another matrix's");
  const size_t size = row_bytes(source);
  std::lock_guard lock(device->busy);
  const DefaultArithmetic arithmetic;
  device->threads.run(ceil_div(count, kPanel), [&](int task, int) {
    const int row = task * kPanel, lanes = std::min(kPanel, count - row);
    const char* from = rows + row * size;
    char* to = const_cast<char*>(panel(first + place(row)));
    if (source != Source::kPacked)
      return device->kernels.pack({format, source, from, lanes, inputs, gains(first + place(row)),
                                   feedback ? feedback->coefficients() : nullptr, to});
    for (size_t at = 0; at < size; at += 4)
      for (int lane = 0; lane < lanes; ++lane)
        std::memcpy(to + at * kPanel + 4 * lane, from + lane * size + at, 4);
  });
}

}  // namespace chairlift
