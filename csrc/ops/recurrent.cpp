// Layers whose state stands for all earlier tokens. A task takes one part of that state through a
// whole chunk, so that it stays in the nearest cache.
#include "../require.h"
#include "operands.h"

namespace chairlift {
namespace {

// Calls work(top row, recurrence, part) for each part of each chunk, with all but its columns set.
template <class Work>
void each_part(Workspace& space, const State& state, int parts, size_t bytes, const Work& work) {
  const std::vector<Row>& rows = space.rows;
  std::vector<int> tops;
  for (size_t top = 0;; top += rows[top].length) {
    if (top == rows.size() || rows[top].waits) {
      space.threads.run(tops.size() * parts, [&](int task, int) {
        const Row& row = rows[tops[task / parts]];
        const int32_t* saves = row.slot->tables[state.group].data() + row.position;
        work(tops[task / parts],
             Recurrence{state.base + task % parts * bytes,
                        state.pool.block_bytes,
                        row.position ? saves[-1] : -1,
                        saves,
                        row.length,
                        0,
                        {},
                        {}},
             task % parts);
      });
      tops.clear();
    }
    if (top == rows.size()) return;
    tops.push_back(top);
  }
}

void choose_columns(Recurrence& run, const Reader& in, const Buffer& out, int top, int first,
                    int width) {
  run.width = width;
  run.in = {in.raw(top) + first, in.buffer.stride};
  run.out = {out.row(top) + first, out.stride};
}

struct DeltaRule {
  Workspace& space;
  Reader queries, keys, values, decay, beta;
  Floats rates, decay_bias;
  bool tiled;
  State state;
  const Buffer& out;

  void operator()() const {
    const size_t rows = space.rows.size(), gates = rates.size();
    const int heads = beta.width, dim = keys.norm_size, key_heads = keys.width / dim;
    space.temporary.reserve(rows * 2 * (gates + keys.width) * sizeof(float));
    float* decays = reinterpret_cast<float*>(space.temporary.data());
    const auto head_at = [&](int head, int r) {
      return decays + 2 * (rows * gates + (head * rows + r) * dim);
    };

    space.each_row(rows, [&](int r, int thread) {
      const float *query = queries.row(r, thread), *key = keys.row(r, thread, 1);
      for (int head = 0; head < key_heads; ++head)
        std::copy_n(key + head * dim, dim, std::copy_n(query + head * dim, dim, head_at(head, r)));
      float* own = decays + r * 2 * gates;
      std::copy_n(decay.row(r, thread), gates, own);
      std::copy_n(beta.row(r, thread), gates, own + gates);
      space.kernels.decay(own, rates.data(), decay_bias.data(), round_up(heads, kPanel));
      space.kernels.activate(Activation::kSigmoid, own + gates, heads);
    });

    const int size = values.width / heads, each = ceil_div(size, kStateColumns);
    const size_t bytes = delta_state_bytes(1, dim, 1);
    each_part(space, state, heads * each, bytes, [&](int top, Recurrence run, int part) {
      const int head = part / each, first = part % each * kStateColumns;
      choose_columns(run, values, out, top, head * size + first,
                     std::min(kStateColumns, size - first));
      float* own = decays + top * 2 * gates + head;
      space.kernels.delta_rule({run,
                                head_at(tiled ? head % key_heads : head / (heads / key_heads), top),
                                dim,
                                {own, 2 * gates},
                                {own + gates, 2 * gates}});
    });
  }
};

}  // namespace

Op convolution(Workspace& space, Input input, Floats taps, Floats bias, Activation activation,
               Place place, int out) {
  const Reader in(space, input);
  const Buffer& buffer = space.buffer(out);
  const int count = taps.size() / in.width, strips = ceil_div(in.width, kStrip);
  require(!space.rows_dropped, "a convolution needs every row");
  require(taps.size() == size_t(count) * in.width && count >= 2 && count <= kMaxTaps,
          "a convolution has 2 to 8 taps for each channel");
  require(buffer.width == in.width && !in.norm_size && activation != Activation::kClamped,
          "a convolution has no norm or gate, and an output as wide as its input");
  bias = padded(std::move(bias), in.width);
  const int each = (1 + count) * kStrip;
  Floats weights(size_t(strips) * each);
  for (int c = 0; c < in.width; ++c) {
    float* own = &weights[size_t(c / kStrip) * each + c % kStrip];
    own[0] = bias.empty() ? 0 : bias[c];
    for (int tap = 0; tap < count; ++tap) own[(1 + tap) * kStrip] = taps[c * count + tap];
  }
  const State state = space.state(place, conv_state_bytes(in.width, count), true);
  return [=, &space, &buffer] {
    each_part(
        space, state, strips, conv_state_bytes(1, count), [&](int top, Recurrence run, int i) {
          choose_columns(run, in, buffer, top, i * kStrip, std::min(kStrip, in.width - i * kStrip));
          space.kernels.convolve({run, &weights[size_t(i) * each], count, activation});
        });
  };
}

Op delta_rule(Workspace& space, Input queries, Input keys, Input values, Input decay, Input beta,
              Floats rates, Floats decay_bias, bool tiled, Place place, int out) {
  const Reader q(space, queries), k(space, keys), v(space, values), a(space, decay), b(space, beta);
  const int heads = b.width, dim = k.norm_size;
  require(!space.rows_dropped, "the delta rule needs every row");
  require(dim > 0 && dim <= kMaxKeyDim && q.norm_size == dim && q.width == k.width,
          "queries and keys have the same heads, with norms of up to 256 dimensions");
  require(heads % (k.width / dim) == 0 && v.width % heads == 0 && a.width == heads &&
              !rates.empty() && !decay_bias.empty(),
          "each key head serves the same number of value heads, and each of those has its gates");
  require(space.buffer(out).width == v.width && !v.norm_size,
          "values have no norm, and the output is as wide as they are");
  const State state = space.state(place, delta_state_bytes(heads, dim, v.width / heads), true);
  return DeltaRule{space,
                   q,
                   k,
                   v,
                   a,
                   b,
                   padded(rates, heads),
                   padded(decay_bias, heads),
                   tiled,
                   state,
                   space.buffer(out)};
}

}  // namespace chairlift
