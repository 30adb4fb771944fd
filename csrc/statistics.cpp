#include "statistics.h"

#include <algorithm>
#include <cmath>

#include "require.h"

namespace chairlift {
namespace {

// Rows become lines, so that each panel holds 16 inputs.
void transpose_rotated(const Matrix& matrix, const float* rows, int count, int first, int width,
                       float* panels) {
  Device& device = *matrix.device;
  const float* gains = matrix.gains();
  device.threads.run(count, [&](int r, int) {
    float x[kFeedback] = {};
    std::copy_n(rows + size_t(r) * matrix.inputs + first, std::min(width, matrix.inputs - first),
                x);
    device.kernels.balance_and_rotate(x, gains ? gains + first : nullptr, width, x);
    for (int i = 0; i < width; i += kPanel)
      std::copy_n(x + i, kPanel, panels + size_t(i) * count + r * kPanel);
  });
}

// Replaces the upper triangle of H by U, from the last column backwards, and stores its transpose.
void factorise(Device& device, float* h, int width, float damping, float* out) {
  double trace = 0;
  for (int i = 0; i < width; ++i) trace += h[i * kFeedback + i];
  const float added = damping * trace / width;
  if (!(added > 0 && trace < 1e30)) return;  // inputs that say nothing get no feedback
  std::vector<float> pivots(width), scaled(width);
  for (int k = width - 1; k >= 0; --k) {
    const int from = k / kPanel * kPanel;
    for (int i = k + 1; i < width; ++i) scaled[i] = h[k * kFeedback + i] * pivots[i];
    const auto remainder = [&](int j) {
      const float* row = h + j * kFeedback;
      return row[k] - device.kernels.dot(row + from, &scaled[from], width - from);
    };
    pivots[k] = std::max(remainder(k), 0.f) + added;
    device.threads.run(ceil_div(k, kStrip), [&](int task, int) {
      for (int j = task * kStrip; j < std::min(k, (task + 1) * kStrip); ++j)
        out[k * kFeedback + j] = h[j * kFeedback + k] = remainder(j) / pivots[k];
    });
  }
}

}  // namespace

// In bands of a fixed height, so that the number of threads changes no sum.
std::vector<double> column_squares(Device& device, Source source, const char* rows, size_t count,
                                   int width) {
  require(source != Source::kPacked, "only floating rows have squares");
  constexpr int kBand = 256, kColumns = 1024;
  const size_t item = source == Source::kFloat32 ? 4 : 2;
  const int bands = (count + kBand - 1) / kBand, slices = ceil_div(width, kColumns);
  std::vector<double> sums(size_t(std::max(bands, 1)) * width);
  std::lock_guard lock(device.busy);
  const DefaultArithmetic arithmetic;
  device.threads.run(bands * slices, [&](int task, int) {
    const size_t band = task / slices;
    const int first = task % slices * kColumns, columns = std::min(kColumns, width - first);
    double* out = &sums[band * width + first];
    float x[kColumns];
    for (size_t r = band * kBand; r < std::min(count, (band + 1) * kBand); ++r) {
      device.kernels.widen(source, rows + (r * width + first) * item, columns, 1, x);
      for (int i = 0; i < columns; ++i) out[i] += double(x[i]) * x[i];
    }
  });
  for (size_t i = width; i < sums.size(); ++i) sums[i % width] += sums[i];
  sums.resize(width);
  return sums;
}

Feedback::Feedback(const Matrix& matrix, const float* rows, int count, float damping)
    : inputs(matrix.inputs), coefficients_(size_t(round_up(inputs, kStrip)) * kFeedback) {
  Device& device = *matrix.device;
  const int padded = round_up(inputs, kStrip), widest = std::min(padded, kFeedback);
  std::vector<float> h(widest * kFeedback);
  const Pages memory(size_t(count) * widest * sizeof(float));
  std::lock_guard lock(device.busy);
  const DefaultArithmetic arithmetic;
  for (int first = 0; first < padded; first += kFeedback) {
    const int width = std::min(kFeedback, padded - first);
    transpose_rotated(matrix, rows, count, first, width, reinterpret_cast<float*>(memory.data()));
    const auto panel = [&](int input) {
      return memory.data() + size_t(input) * count * sizeof(float);
    };
    device.threads.run(width / kPanel, [&](int task, int) {
      const int top = task * kPanel;
      for (int left = top; left < width; left += kPanel)
        device.kernels.correlate(panel(top), panel(left), count, &h[top * kFeedback + left],
                                 kFeedback);
    });
    factorise(device, h.data(), width, damping, &coefficients_[size_t(first) * kFeedback]);
  }
}

}  // namespace chairlift
