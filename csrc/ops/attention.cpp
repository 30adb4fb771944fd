// Every key and value is stored before any is read, so a sequence may use blocks that another one
// fills in the same step.
#include "../require.h"
#include "operands.h"

namespace chairlift {
namespace {

constexpr int kQueriesPerTask = 48;

struct HeadReader {
  HeadReader(Workspace& space, const Heads& heads, int dim)
      : buffer(space.buffer(heads.buffer)),
        column(heads.column),
        count(heads.count),
        dim(dim),
        norm{padded(heads.norm.gain, dim), heads.norm.epsilon} {
    require(count > 0 && count <= 1024 && column >= 0 && column <= buffer.width - count * dim,
            "the buffers do not fit the heads");
  }

  const float* head(int row, int index) const { return buffer.row(row) + column + index * dim; }

  const Buffer& buffer;
  const int column, count, dim;
  const RmsNorm norm;
};

struct Attention {
  Workspace& space;
  HeadReader queries, keys, values;
  const Rope* rope;
  float scale;
  int window;
  bool quantised;
  size_t offset;  // of this layer in a block
  const Buffer& out;

  void operator()() const {
    store_kv();
    attend();
  }

  HeadCache cache(int row, int head) const {
    return {space.cache.data() + offset + head * head_block_bytes(keys.dim, quantised),
            space.block_bytes, space.rows[row].slot->blocks.data(), quantised, keys.dim};
  }

  Rotary rotary(int row, const RmsNorm& rms) const {
    const Norm norm{or_null(rms.gain), rms.epsilon};
    if (!rope) return {norm, nullptr, 0};
    const int pairs = rope->frequencies.size();
    return {norm, rope->angles.data() + size_t(row) * 2 * pairs, pairs};
  }

  // Head by head, so that two threads seldom write to one cache line.
  void store_kv() const {
    const int rows = space.rows.size(), bands = ceil_div(rows, kBlock);
    space.pool.run(keys.count * bands, [&](int task, int) {
      const int head = task / bands, top = task % bands * kBlock;
      for (int r = top; r < std::min(rows, top + kBlock); ++r)
        space.kernels.store_kv(cache(r, head), rotary(r, keys.norm), space.rows[r].position,
                               keys.head(r, head), values.head(r, head));
    });
  }

  // Even a short chunk is cut for every thread: five KV heads alone would keep two unevenly busy.
  int tokens_per_task(const Row& row) const {
    const int share = round_up(ceil_div(row.length, space.pool.size()), 2);
    return std::clamp(kQueriesPerTask / (queries.count / keys.count), 1, share);
  }

  void attend() const {
    std::vector<int> tops;
    for (size_t r = 0; r < space.rows.size(); ++r)
      if (space.rows[r].index % tokens_per_task(space.rows[r]) == 0) tops.push_back(r);
    const int group = queries.count / keys.count;
    space.pool.run(keys.count * tops.size(), [&](int task, int) {
      const int head = task / tops.size(), r = tops[task % tops.size()];
      const Row& row = space.rows[r];
      space.kernels.attend({cache(r, head), rotary(r, queries.norm), queries.head(r, head * group),
                            queries.buffer.stride, row.position,
                            std::min(tokens_per_task(row), row.length - row.index), group, window,
                            scale, out.row(r) + head * group * queries.dim, out.stride});
    });
  }
};

}  // namespace

Op attention(Workspace& space, Heads queries, Heads keys, Heads values, int head_dim, int rope,
             float scale, int window, bool quantised, int out) {
  require(!space.rows_dropped, "attention needs every row");
  require(head_dim > 0 && head_dim <= kMaxHeadDim, "a head has at most 256 dimensions");
  const HeadReader q(space, queries, head_dim), k(space, keys, head_dim),
      v(space, values, head_dim);
  require(v.count == k.count && q.count % k.count == 0 && q.count / k.count <= kMaxQueries,
          "each KV head serves the same number of query heads, 64 at most");
  require(v.norm.gain.empty(), "values have no norm");
  const Rope* angles = rope == -1 ? nullptr : &space.rope(rope);
  require(!angles || 2 * angles->frequencies.size() <= size_t(head_dim),
          "more frequencies than a head has pairs");
  require(window >= 0 && window <= kMaxPosition, "a window has at most 16,777,216 positions");
  const Buffer& buffer = space.buffer(out);
  require(buffer.width == q.count * head_dim && out != queries.buffer,
          "attention needs an output of its own, as wide as its queries");
  const size_t offset = space.claim_cache(k.count * head_block_bytes(head_dim, quantised));
  return Attention{space,     q,      k,     v, angles, scale, window ? window : kMaxPosition,
                   quantised, offset, buffer};
}

}  // namespace chairlift
