// Every key and value is stored before any is read, so a sequence may use blocks that another one
// fills in the same step.
#include "../require.h"
#include "attention_tasks.h"
#include "operands.h"

namespace chairlift {
namespace {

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
  KvFormat format;
  size_t offset;  // of this layer in a block
  const Buffer& out;

  void operator()() const {
    store_kv();
    attend();
  }

  HeadCache cache(int row, int head) const {
    return {space.cache.data() + offset + head * head_block_bytes(keys.dim, format),
            space.block_bytes, space.rows[row].slot->blocks.data(), format, keys.dim};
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
      const int end = std::min(rows, top + kBlock);
      for (int r = top; r < end; ++r) {
        for (int i = 0; i < keys.dim; i += kPanel) {
          __builtin_prefetch(keys.head(r, head) + i);
          __builtin_prefetch(values.head(r, head) + i);
        }
      }
      for (int r = top; r < end; ++r)
        space.kernels.store_kv(cache(r, head), rotary(r, keys.norm), space.rows[r].position,
                               keys.head(r, head), values.head(r, head));
    });
  }

  // Only a decode reads its blocks too few times to hide the wait for them.
  void list_blocks(const AttentionTasks::Task& task, int head, const char** blocks) const {
    const Row& row = space.rows[task.rows[0]];
    if (row.length > AttentionTasks::kQueries) return;
    const HeadCache kv = cache(task.rows[0], head);
    const int first = std::max(task.first_span * kSpan, row.position + 1 - window);
    const int last = std::min((task.first_span + 1) * kSpan - 1, row.position);
    for (int block = first / kBlock; block <= last / kBlock; ++block)
      *blocks++ = kv.base + kv.blocks[block] * kv.block_stride;
  }

  void attend() const {
    const int group = queries.count / keys.count, dim = queries.dim;
    const size_t floats = partial_floats(dim), row_bytes = queries.count * floats * sizeof(float);
    const AttentionTasks plan(space.rows, window, group, space.pool.size(), row_bytes);
    space.temporary.reserve(plan.partials * row_bytes);
    const auto partial = [&](int r, int head, int span) {
      const auto& [first, spans, place] = plan.splits[r];
      const size_t index = size_t(place) * queries.count + head * spans + (span - first);
      return reinterpret_cast<float*>(space.temporary.data()) + index * floats;
    };

    // Where threads would be idle, the heads of a group go to tasks of their own.
    const int count = plan.tasks.size();
    int heads = group;
    while (heads > 1 && (group % heads || count * queries.count / heads < space.pool.size()))
      --heads;
    // A thread takes neighbouring tasks, so those keep to one head, which then stays in its cache.
    const int parts = queries.count / heads;
    const auto task_at = [&](int index) {
      return std::pair{&plan.tasks[index % count], index / count * heads};
    };
    space.pool.run(count * parts, [&](int index, int) {
      const auto [task, first_head] = task_at(index);
      Query list[kMaxQueries];
      Query* query = list;
      for (int i = 0; i < task->count; ++i) {
        const int r = task->rows[i];
        const float* angles = rotary(r, queries.norm).angles;
        for (int head = first_head; head < first_head + heads; ++head)
          *query++ = {queries.head(r, head), angles, space.rows[r].position,
                      task->partial ? partial(r, head, task->first_span) : out.row(r) + head * dim};
      }
      AttentionTask work{cache(task->rows[0], first_head / group),
                         rotary(0, queries.norm),
                         list,
                         int(query - list),
                         task->first_span,
                         task->end_span,
                         task->partial,
                         window,
                         scale,
                         {}};
      if (index + 1 < count * parts) {
        const auto [next, next_head] = task_at(index + 1);
        list_blocks(*next, next_head / group, work.upcoming);
      }
      space.kernels.attend(work);
    });

    space.pool.run(plan.partials ? plan.splits.size() : 0, [&](int r, int) {
      const auto& [first, spans, place] = plan.splits[r];
      for (int head = 0; spans && head < queries.count; ++head)
        space.kernels.merge(partial(r, head, first), spans, dim, out.row(r) + head * dim);
    });
  }
};

}  // namespace

Op attention(Workspace& space, Heads queries, Heads keys, Heads values, int head_dim, int rope,
             float scale, int window, KvFormat format, int out) {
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
  const size_t offset = space.claim_cache(k.count * head_block_bytes(head_dim, format));
  return Attention{space,  q,      k,     v, angles, scale, window ? window : kMaxPosition,
                   format, offset, buffer};
}

}  // namespace chairlift
