#include "workspace.h"

#include <cmath>

#include "require.h"

namespace chairlift {
namespace {

size_t pool_bytes(size_t block_bytes, int blocks) {
  require(blocks > 0 && blocks <= 1 << 24, "the cache has 1 to 16,777,216 blocks");
  require(block_bytes < size_t{1} << 39 && block_bytes % kLine == 0,
          "a block is whole cache lines, and under 512 GiB");
  return block_bytes * blocks;
}

}  // namespace

Workspace::Workspace(std::shared_ptr<Device> device, int vocabulary, size_t block_bytes, int blocks)
    : device(device),
      kernels(device->kernels),
      pool(device->pool),
      vocabulary(vocabulary),
      block_bytes(block_bytes),
      cache(pool_bytes(block_bytes, blocks)),
      scratch_(pool.size()) {}

int Workspace::add_buffer(int width) {
  require(width > 0 && width <= 1 << 22, "a buffer is 1 to 4,194,304 floats wide");
  for (Floats& row : scratch_) row.resize(std::max<size_t>(row.size(), round_up(width, kStrip)));
  buffers_.emplace_back(width);
  return buffers_.size() - 1;
}

int Workspace::add_rope(Floats frequencies, float amplitude) {
  ropes_.push_back({std::move(frequencies), amplitude, {}});
  return ropes_.size() - 1;
}

const Buffer& Workspace::buffer(int id) const {
  require(id >= 0 && id < int(buffers_.size()), "no such buffer");
  return buffers_[id];
}

const Rope& Workspace::rope(int id) const {
  require(id >= 0 && id < int(ropes_.size()), "no such rope");
  return ropes_[id];
}

size_t Workspace::claim_cache(size_t bytes) {
  require(bytes <= block_bytes - claimed_, "the cache's blocks have no room for this layer");
  return std::exchange(claimed_, claimed_ + bytes);
}

void Workspace::begin(std::vector<Row> step_rows) {
  rows = std::move(step_rows);
  products = 0;
  for (Buffer& buffer : buffers_) buffer.reserve(rows.size());
  for (Rope& rope : ropes_) {
    const size_t pairs = rope.frequencies.size();
    rope.angles.resize(rows.size() * 2 * pairs);
    each_row(rows.size(), [&](int r, int) {
      for (size_t i = 0; i < pairs; ++i) {
        const double angle = float(rows[r].position) * rope.frequencies[i];  // as models train
        rope.angles[2 * pairs * r + i] = std::cos(angle) * rope.amplitude;
        rope.angles[2 * pairs * r + pairs + i] = std::sin(angle) * rope.amplitude;
      }
    });
  }
}

void Workspace::check_interrupt() const {
  if (interrupted) throw std::runtime_error("the step was interrupted");
}

}  // namespace chairlift
