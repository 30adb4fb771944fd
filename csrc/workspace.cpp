#include "workspace.h"

#include <cmath>

#include "require.h"

namespace chairlift {

Pool::Pool(int blocks, size_t block_bytes, int window, bool recurrent)
    : Layers{blocks, window ? window : kMaxPosition, recurrent}, block_bytes(block_bytes) {
  require(blocks > 0 && blocks <= 1 << 30, "a pool has 1 to 1,073,741,824 blocks");
  require(block_bytes < size_t{1} << 33 && block_bytes % kLine == 0,
          "a block is whole cache lines, and under 8 GiB");
  require(window >= 0 && window <= kMaxPosition, "a window has at most 16,777,216 positions");
}

Workspace::Workspace(std::shared_ptr<Device> device, int vocabulary, std::vector<Pool> pools)
    : device(device),
      kernels(device->kernels),
      threads(device->threads),
      vocabulary(vocabulary),
      groups(std::move(pools)),
      scratch_(2 * threads.size()) {
  for (const Pool& group : groups) caches.emplace_back(group.block_bytes * group.blocks);
}

int Workspace::add_buffer(int width) {
  require(width > 0 && width <= 1 << 22, "a buffer is 1 to 4,194,304 floats wide");
  for (Floats& row : scratch_) row.resize(std::max<size_t>(row.size(), round_up(width, kStrip)));
  buffers_.emplace_back(width);
  return buffers_.size() - 1;
}

int Workspace::add_rope(Floats frequencies, float amplitude, Ids axes) {
  require(axes.empty() || axes.size() == frequencies.size(), "each pair has one axis");
  for (int axis : axes) require(axis >= 0 && axis < 3, "no such axis");
  ropes_.push_back({std::move(frequencies), amplitude, std::move(axes), {}});
  return ropes_.size() - 1;
}

void Workspace::keep(int id, int rows) {
  require(buffer(id).kept_rows == 0 && rows > 0, "a buffer is kept once, with some rows");
  buffers_[id].reserve(buffers_[id].kept_rows = rows);
}

const Buffer& Workspace::buffer(int id) const {
  require(id >= 0 && id < int(buffers_.size()), "no such buffer");
  return buffers_[id];
}

const Rope& Workspace::rope(int id) const {
  require(id >= 0 && id < int(ropes_.size()), "no such rope");
  return ropes_[id];
}

State Workspace::state(Place place, size_t bytes, bool recurrent) const {
  require(size_t(place.group) < groups.size() && groups[place.group].recurrent == recurrent,
          "no such group of this kind");
  const Pool& group = groups[place.group];
  require(place.offset <= group.block_bytes && bytes <= group.block_bytes - place.offset &&
              place.offset % kLine == 0,
          "the cache's blocks have no room for this layer");
  return {caches[place.group].data() + place.offset, group, place.group};
}

void Workspace::set_band(int top, int count) {
  for (const Buffer& buffer : buffers_)
    require(!buffer.kept_rows || size_t(top) + count <= buffer.kept_rows, "the tile is too large");
  for (Buffer& buffer : buffers_) buffer.top = buffer.kept_rows ? top : 0;
}

void Workspace::set_rows(std::vector<Row> step_rows) {
  rows = std::move(step_rows);
  for (Rope& rope : ropes_) rope.angles.clear();
  make_room();
}

void Workspace::make_room() {
  for (Buffer& buffer : buffers_) buffer.reserve(rows.size());
  for (Rope& rope : ropes_) {
    if (!rope.angles.empty()) continue;
    const size_t pairs = rope.frequencies.size();
    rope.angles.resize(rows.size() * 2 * pairs);
    each_row(rows.size(), [&](int r, int) {
      for (size_t i = 0; i < pairs; ++i) {
        const int place = rope.axes.empty() ? rows[r].position : rows[r].coordinates[rope.axes[i]];
        const double angle = float(place) * rope.frequencies[i];  // as models train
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
