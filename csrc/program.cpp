#include "program.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "require.h"

namespace chairlift {
namespace {

constexpr int kMaxPosition = 1 << 24;  // where float32 stops counting exactly
constexpr int kLogitRows = 64;         // logits are made in batches: a row can be a megabyte
constexpr int kRowsPerTask = 4;
constexpr int kQueriesPerTask = 48;

bool gated(Epilogue epilogue) { return epilogue != Epilogue::kStore && epilogue != Epilogue::kAdd; }

// Checks an optional vector's length, and pads it as the kernels expect.
void pad(std::vector<float>& values, int width) {
  require(values.empty() || int(values.size()) == width, "a gain or bias has the wrong length");
  if (!values.empty()) values.resize(round_up(width, kStrip));
}

const float* or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

Shape checked(Shape shape, int blocks) {
  require(shape.layers > 0 && shape.layers <= 1024, "a model has 1 to 1,024 layers");
  require(shape.head_dim > 0 && shape.head_dim <= kMaxHeadDim, "a head has at most 256 dimensions");
  require(shape.kv_heads > 0 && shape.kv_heads <= 1024 && shape.heads > 0 &&
              shape.heads % shape.kv_heads == 0 && shape.heads / shape.kv_heads <= kMaxQueries,
          "each KV head serves the same number of query heads, 64 at most");
  require(blocks > 0 && blocks <= 1 << 24, "the cache has 1 to 16,777,216 blocks");
  return shape;
}

}  // namespace

Program::Program(std::shared_ptr<Device> device, Shape shape, int blocks)
    : device_(device),
      shape_(checked(shape, blocks)),
      blocks_(blocks),
      cache_(shape.block_bytes() * blocks),
      scratch_(device->pool.size()) {}

// Recording

int Program::width_of(int buffer) const {
  require(buffer >= 0 && buffer < int(buffers_.size()), "no such buffer");
  return buffers_[buffer].width;
}

void Program::record(std::function<void()> op) {
  require(!head_.matrix, "the head ends a program");
  ops_.push_back(std::move(op));
}

int Program::buffer(int width) {
  require(!head_.matrix, "the head ends a program");
  require(width > 0 && width <= 1 << 22, "a buffer is 1 to 4,194,304 floats wide");
  const size_t padded = round_up(width, kStrip);
  for (auto& row : scratch_) row.resize(std::max(row.size(), padded));
  buffers_.push_back({width, padded + kPanel, {}});  // the odd line spreads rows over cache sets
  return buffers_.size() - 1;
}

int Program::rope(std::vector<float> frequencies, float amplitude) {
  require(!head_.matrix, "the head ends a program");
  require(2 * frequencies.size() <= size_t(shape_.head_dim),
          "more frequencies than a head has pairs");
  ropes_.push_back({std::move(frequencies), amplitude, {}});
  return ropes_.size() - 1;
}

void Program::embed(std::shared_ptr<Matrix> table, float scale, int out) {
  require(table->format != Format::kInt4 && table->inputs == width_of(out) && ops_.empty(),
          "the embedding comes first, fits its buffer and is not int4");
  embedding_rows_ = table->outputs;
  record([=] {
    each_row(rows_.size(), [&](int r, int) {
      const int token = rows_[r].segment->tokens[rows_[r].index],
                padded = round_up(table->inputs, kStrip);
      float* row = buffers_[out].row(r);
      device_->kernels.unpack(table->format, table->panel(token), token % kPanel, table->inputs,
                              row);
      for (int i = 0; i < padded; ++i) row[i] = i < table->inputs ? row[i] * scale : 0.f;
    });
  });
}

void Program::check(Linear& op, int in) const {
  require(op.matrix && op.matrix->device == device_, "the matrix was packed for another device");
  require(op.matrix->inputs == width_of(in), "the matrix does not fit its input");
  pad(op.gain, op.matrix->inputs);
  pad(op.bias, op.matrix->outputs);
}

void Program::linear(Linear op, int in, int out) {
  check(op, in);
  require(op.matrix->outputs ==
              (gated(op.epilogue) ? 2 * round_up(width_of(out), kStrip / 2) : width_of(out)),
          "the matrix does not fit its output");
  record([=] { multiply(op, buffers_[in], 0, rows_.size(), buffers_[out]); });
}

void Program::attention(Attention op, int qkv, int out) {
  require(layers_recorded_ < shape_.layers && !rows_dropped_, "attention does not belong here");
  require(op.rope >= -1 && op.rope < int(ropes_.size()) && op.window >= 0,
          "no such rope or window");
  require(width_of(qkv) == (shape_.heads + 2 * shape_.kv_heads) * shape_.head_dim &&
              width_of(out) == shape_.heads * shape_.head_dim,
          "the buffers do not fit the heads");
  pad(op.query_gain, shape_.head_dim);
  pad(op.key_gain, shape_.head_dim);
  record([=, layer = layers_recorded_++] { attend(op, layer, buffers_[qkv], buffers_[out]); });
}

void Program::add_normalised(std::vector<float> gain, int in, int out) {
  const int width = width_of(in);
  require(width == width_of(out) && !gain.empty(), "a norm needs a gain and equal widths");
  pad(gain, width);
  record([=] {
    each_row(rows_.size(), [&](int r, int thread) {
      float *normalised = scratch_[thread].data(), *sum = buffers_[out].row(r);
      device_->kernels.normalise(buffers_[in].row(r), width, {gain.data(), shape_.epsilon},
                                 normalised);
      for (int i = 0; i < width; ++i) sum[i] += normalised[i];
    });
  });
}

// After the last layer has stored its keys and values, only the rows that give output matter.
void Program::keep_output_rows(std::vector<int> buffers) {
  for (int buffer : buffers) width_of(buffer);
  rows_dropped_ = true;
  record([=] {
    size_t kept = 0;
    for (size_t r = 0; r < rows_.size(); ++r) {
      if (rows_[r].output() < 0) continue;
      for (int id : buffers)
        if (kept != r)
          std::copy_n(buffers_[id].row(r), buffers_[id].stride, buffers_[id].row(kept));
      rows_[kept++] = rows_[r];
    }
    rows_.resize(kept);
  });
}

void Program::head(Linear op, int in) {
  check(op, in);
  require(!head_.matrix && rows_dropped_ && op.epilogue == Epilogue::kStore &&
              op.matrix->outputs == embedding_rows_,
          "the head follows keep_output_rows, and has a row for each embedding");
  const size_t stride = round_up(op.matrix->outputs, kStrip) + kPanel;
  logits_ = {op.matrix->outputs, stride, {}};
  for (int thread = 0; thread < device_->pool.size(); ++thread)
    samplers_.emplace_back(device_->kernels, op.matrix->outputs);
  head_input_ = in;
  head_ = std::move(op);
}

// Replaying

template <class Work>
void Program::each_row(int rows, const Work& work) {
  device_->pool.run(ceil_div(rows, kRowsPerTask), [&](int task, int thread) {
    for (int r = task * kRowsPerTask; r < std::min(rows, (task + 1) * kRowsPerTask); ++r)
      work(r, thread);
  });
}

void Program::check(const Segment& segment) const {
  const auto known = [&](int32_t token) { return token >= 0 && token < vocabulary(); };
  const auto all_known = [&](const auto& tokens) {
    return std::all_of(tokens.begin(), tokens.end(), known);
  };
  require(segment.start >= 0 && !segment.tokens.empty() &&
              segment.start + segment.tokens.size() <= size_t{kMaxPosition},
          "a segment has tokens, at positions below 16,777,216");
  require(all_known(segment.tokens) && all_known(segment.targets) && all_known(segment.earlier),
          "a token id is outside the vocabulary");
  for (const auto& entry : segment.sampling.logit_bias)
    require(known(entry.first), "a biased token id is outside the vocabulary");
  require(segment.targets.size() + segment.uniforms.size() <= segment.tokens.size(),
          "more outputs than rows");
  require(segment.earlier.empty() || segment.earlier.size() == size_t(segment.start),
          "the earlier tokens must reach the start");
  require(segment.masks.empty() || segment.masks.size() == segment.uniforms.size(),
          "a mask for each draw");
  for (const auto& mask : segment.masks)
    require(mask.empty() || 8 * mask.size() >= size_t(vocabulary()), "a mask is too short");
  require(segment.blocks.size() * kBlock >= segment.start + segment.tokens.size(),
          "too few blocks");
  for (int32_t block : segment.blocks) require(block >= 0 && block < blocks_, "no such block");
}

void Program::lay_out(const std::vector<Segment>& segments) {
  rows_.clear();
  for (const Segment& segment : segments) {
    check(segment);
    for (int index = 0; index < segment.size(); ++index) rows_.push_back({&segment, index});
    require(rows_.size() <= 1 << 20, "a step has at most 1,048,576 rows");
  }
  for (Buffer& buffer : buffers_)
    buffer.pages.reserve(rows_.size() * buffer.stride * sizeof(float));
  for (Rope& rope : ropes_) {
    const size_t pairs = rope.frequencies.size();
    rope.angles.resize(rows_.size() * 2 * pairs);
    each_row(rows_.size(), [&](int r, int) {
      for (size_t i = 0; i < pairs; ++i) {
        const double angle = float(rows_[r].position()) * rope.frequencies[i];  // as models train
        rope.angles[2 * pairs * r + i] = std::cos(angle) * rope.amplitude;
        rope.angles[2 * pairs * r + pairs + i] = std::sin(angle) * rope.amplitude;
      }
    });
  }
}

void Program::multiply(const Linear& op, const Buffer& in, int first, int rows, const Buffer& out) {
  if (rows == 0) return;
  const Kernels& kernels = device_->kernels;
  const Matrix& matrix = *op.matrix;
  const size_t stride = prepared_bytes(matrix.format, matrix.inputs);
  prepared_.reserve(rows * stride);
  each_row(rows, [&](int r, int thread) {
    const float* row = in.row(first + r);
    if (!op.gain.empty()) {
      float* normalised = scratch_[thread].data();
      kernels.normalise(row, in.width, {op.gain.data(), shape_.epsilon}, normalised);
      std::fill(normalised + in.width, normalised + round_up(in.width, kStrip), 0.f);
      row = normalised;
    }
    kernels.prepare(matrix.format, row, matrix.inputs, prepared_.data() + r * stride);
  });

  const int strips = ceil_div(matrix.outputs, kStrip), bands = ceil_div(rows, kStripRows);
  const int band_rows = round_up(ceil_div(rows, bands), 12);  // whole tiles of 2, 4 or 6 rows
  device_->pool.run(strips * ceil_div(rows, band_rows), [&](int task, int) {
    const int top = task / strips * band_rows, column = task % strips * kStrip;
    kernels.multiply_strip(
        {matrix.format, matrix.panel(column), panel_bytes(matrix.format, matrix.inputs),
         matrix.inputs, prepared_.data() + top * stride, stride, std::min(band_rows, rows - top),
         op.bias.empty() ? nullptr : op.bias.data() + column, op.epilogue,
         out.row(top) + (gated(op.epilogue) ? column / 2 : column), out.stride});
  });
}

// Every key and value is stored before any is read, so a sequence may use blocks that another one
// fills in the same step.
void Program::attend(const Attention& op, int layer, const Buffer& qkv, const Buffer& out) {
  const int dim = shape_.head_dim, kv_heads = shape_.kv_heads, group = shape_.heads / kv_heads;
  const int rows = rows_.size();
  const auto cache = [&](int r, int head) {
    const size_t offset =
        (size_t(layer) * kv_heads + head) * head_block_bytes(dim, shape_.quantised_cache);
    return HeadCache{cache_.data() + offset, shape_.block_bytes(), rows_[r].segment->blocks.data(),
                     shape_.quantised_cache, dim};
  };
  const auto rotary = [&](int r, const std::vector<float>& gain) {
    const Norm norm{or_null(gain), shape_.epsilon};
    if (op.rope < 0) return Rotary{norm, nullptr, 0};
    const int pairs = ropes_[op.rope].frequencies.size();
    return Rotary{norm, ropes_[op.rope].angles.data() + size_t(r) * 2 * pairs, pairs};
  };

  // Head by head, so that two threads seldom write to one cache line.
  const int bands = ceil_div(rows, kBlock);
  device_->pool.run(kv_heads * bands, [&](int task, int) {
    const int head = task / bands, top = task % bands * kBlock;
    for (int r = top; r < std::min(rows, top + kBlock); ++r) {
      const float* key = qkv.row(r) + (shape_.heads + head) * dim;
      device_->kernels.remember(cache(r, head), rotary(r, op.key_gain), rows_[r].position(), key,
                                key + kv_heads * dim);
    }
  });

  // Even a short chunk is cut for every thread: five KV heads alone would keep two unevenly busy.
  const auto stretch = [&](const Segment& segment) {
    const int share = round_up(ceil_div(segment.size(), device_->pool.size()), 2);
    return std::clamp(kQueriesPerTask / group, 1, share);
  };
  std::vector<int> tops;
  for (int r = 0; r < rows; ++r)
    if (rows_[r].index % stretch(*rows_[r].segment) == 0) tops.push_back(r);
  device_->pool.run(kv_heads * tops.size(), [&](int task, int) {
    const int head = task / tops.size(), r = tops[task % tops.size()];
    device_->kernels.attend(
        {cache(r, head), rotary(r, op.query_gain), qkv.row(r) + head * group * dim, qkv.stride,
         rows_[r].position(),
         std::min(stretch(*rows_[r].segment), rows_[r].segment->size() - rows_[r].index), group,
         op.window ? op.window : kMaxPosition, op.scale, out.row(r) + head * group * dim,
         out.stride});
  });
}

Pick Program::pick(const Row& row, float* logits, int thread) {
  std::fill(logits + vocabulary(), logits + round_up(vocabulary(), kStrip),
            -std::numeric_limits<float>::infinity());
  const Segment& segment = *row.segment;
  const Sampling& sampling = segment.sampling;
  const int draw = row.output() - int(segment.targets.size());
  if (draw < 0)
    return samplers_[thread].score(logits, segment.targets[row.output()], sampling.prompt_logprobs);
  std::vector<int32_t> history;
  if (sampling.presence_penalty != 0 || sampling.frequency_penalty != 0 ||
      sampling.repetition_penalty != 1) {
    history = segment.earlier;
    history.insert(history.end(), segment.tokens.begin(), segment.tokens.begin() + row.index + 1);
  }
  const auto mask = segment.masks.empty() ? std::string_view() : segment.masks[draw];
  return samplers_[thread].sample(
      logits, sampling, {history.data(), int(history.size()), segment.uniforms[draw], mask});
}

std::vector<std::vector<Pick>> Program::step(const std::vector<Segment>& segments,
                                             std::vector<float>* logits) {
  require(head_.matrix != nullptr, "the program has no head yet");
  std::lock_guard lock(device_->busy);
  const auto carry_on = [&] {
    if (interrupted_) throw std::runtime_error("the step was interrupted");
  };
  lay_out(segments);
  for (const auto& op : ops_) {
    carry_on();
    op();
  }

  std::vector<std::vector<Pick>> picks;
  for (const Segment& segment : segments) picks.emplace_back(segment.outputs());
  for (int first = 0; first < int(rows_.size()); first += kLogitRows) {
    carry_on();
    const int count = std::min<int>(kLogitRows, rows_.size() - first);
    logits_.pages.reserve(count * logits_.stride * sizeof(float));
    multiply(head_, buffers_[head_input_], first, count, logits_);
    device_->pool.run(count, [&](int r, int thread) {
      const Row& row = rows_[first + r];
      picks[row.segment - segments.data()][row.output()] = pick(row, logits_.row(r), thread);
    });
    for (int r = 0; logits && r < count; ++r)
      logits->insert(logits->end(), logits_.row(r), logits_.row(r) + vocabulary());
  }
  return picks;
}

}  // namespace chairlift
