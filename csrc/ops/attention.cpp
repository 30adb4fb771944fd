// Every key and value is stored before any is read, so a sequence may use blocks that another one
// fills in the same step.
#include <limits>

#include "../require.h"
#include "attention_tasks.h"
#include "operands.h"

namespace chairlift {
namespace {

// One layer's part of the cache.
struct Cached {
  Workspace& space;
  KvLayer layer;
  State state;
  const Rope* rope;

  HeadCache cache(int row, int head) const {
    return {state.base + head * head_block_bytes(layer.head_dim, layer.format),
            state.pool.block_bytes, space.rows[row].slot->tables[state.group].data(), layer.format,
            layer.head_dim};
  }

  Rotary rotary(int row, const Reader& heads) const {
    if (!rope) return {heads.head_norm(), nullptr, 0};
    const int pairs = rope->frequencies.size();
    return {heads.head_norm(), rope->angles.data() + size_t(row) * 2 * pairs, pairs};
  }

  Reader reader(const Input& input, int heads) const {
    const Reader made(space, input);
    const int dim = layer.head_dim;
    require(made.width == heads * dim && (!made.norm_size || made.norm_size == dim) &&
                made.activation == Activation::kNone,
            "the buffers do not fit the heads");
    return made;
  }
};

Cached cached(Workspace& space, const KvLayer& layer) {
  const int dim = layer.head_dim;
  require(dim > 0 && dim <= kMaxHeadDim, "a head has at most 512 dimensions");
  require(layer.heads > 0, "a layer has KV heads");
  const Rope* rope = layer.rope == -1 ? nullptr : &space.rope(layer.rope);
  require(!rope || 2 * rope->frequencies.size() <= size_t(dim),
          "more frequencies than a head has pairs");
  const size_t bytes = layer.heads * head_block_bytes(dim, layer.format);
  return {space, layer, space.state(layer.place, bytes, false), rope};
}

struct Store : Cached {
  Reader keys, values;

  // Head by head, so that two threads seldom write to one cache line.
  void operator()() const {
    const int rows = space.rows.size(), bands = ceil_div(rows, kBlock);
    space.threads.run(layer.heads * bands, [&](int task, int) {
      const int head = task / bands, top = task % bands * kBlock;
      const int end = std::min(rows, top + kBlock), column = head * layer.head_dim;
      for (int r = top; r < end; ++r) {
        for (int i = 0; i < layer.head_dim; i += kPanel) {
          __builtin_prefetch(keys.raw(r) + column + i);
          __builtin_prefetch(values.raw(r) + column + i);
        }
      }
      for (int r = top; r < end; ++r)
        space.kernels.store_kv(cache(r, head), rotary(r, keys), values.head_norm(),
                               space.rows[r].position, keys.raw(r) + column,
                               values.raw(r) + column);
    });
  }
};

struct Attention : Cached {
  Reader queries;
  Op store;  // or none
  float scale;
  Floats sinks;
  const Buffer& out;
  Floats biases;
  int farthest;  // distance that has a bias

  void operator()() const {
    if (!biases.empty())
      for (const Row& row : space.rows)
        require(row.position <= farthest, "a text is longer than the biases reach");
    if (store) store();
    attend();
  }

  const float* biases_by_position(int row, int head) const {
    if (biases.empty()) return nullptr;
    return &biases[size_t(head) * (2 * farthest + 1) + farthest - space.rows[row].position];
  }

  // Only a decode reads its blocks too few times to hide the wait for them.
  void list_blocks(const AttentionTasks::Task& task, int head, const char** blocks) const {
    const Row& row = space.rows[task.rows[0]];
    if (row.length > AttentionTasks::kQueries) return;
    const HeadCache kv = cache(task.rows[0], head);
    const int first = std::max(task.first_span * kSpan, row.position + 1 - state.pool.window);
    const int last = std::min((task.first_span + 1) * kSpan - 1, row.position);
    for (int block = first / kBlock; block <= last / kBlock; ++block)
      *blocks++ = kv.base + kv.blocks[block] * kv.block_stride;
  }

  void attend() const {
    const int dim = layer.head_dim, all = queries.width / dim, group = all / layer.heads;
    const size_t floats = partial_floats(dim), row_bytes = all * floats * sizeof(float);
    const AttentionTasks plan(space.rows, state, layer, group, space.threads.size(), row_bytes);
    space.temporary.reserve(plan.partials * row_bytes);
    const auto partial = [&](int r, int head, int span) {
      const auto& [first, spans, place] = plan.splits[r];
      const size_t index = size_t(place) * all + head * spans + (span - first);
      return reinterpret_cast<float*>(space.temporary.data()) + index * floats;
    };

    // Where threads would be idle, the heads of a group go to tasks of their own.
    const int count = plan.tasks.size();
    int heads = group;
    while (heads > 1 && (group % heads || count * all / heads < space.threads.size())) --heads;
    // A thread takes neighbouring tasks, so those keep to one head, which then stays in its cache.
    const int parts = all / heads;
    const auto task_at = [&](int index) {
      return std::pair{&plan.tasks[index % count], index / count * heads};
    };
    space.threads.run(count * parts, [&](int index, int) {
      const auto [task, first_head] = task_at(index);
      Query list[kMaxQueries];
      Query* query = list;
      for (int i = 0; i < task->count; ++i) {
        const int r = task->rows[i];
        const float* angles = rotary(r, queries).angles;
        for (int head = first_head; head < first_head + heads; ++head)
          *query++ = {queries.raw(r) + head * dim,
                      angles,
                      plan.first_seen(r),
                      plan.last_seen(r),
                      biases_by_position(r, head),
                      sinks[head],
                      task->partial ? partial(r, head, task->first_span) : out.row(r) + head * dim};
      }
      AttentionTask work{cache(task->rows[0], first_head / group),
                         rotary(0, queries),
                         list,
                         int(query - list),
                         task->first_span,
                         task->end_span,
                         task->partial,
                         scale,
                         {}};
      if (index + 1 < count * parts) {
        const auto [next, next_head] = task_at(index + 1);
        list_blocks(*next, next_head / group, work.upcoming);
      }
      space.kernels.attend(work);
    });

    const auto merges = plan.merges(all);
    space.threads.run(merges.size(), [&](int index, int) {
      const auto& [r, first_head, end_head] = merges[index];
      const auto& [first, spans, place] = plan.splits[r];
      for (int head = first_head; head < end_head; ++head)
        space.kernels.merge(partial(r, head, first), spans, dim, sinks[head],
                            out.row(r) + head * dim);
    });
  }
};

}  // namespace

Op store_kv(Workspace& space, Input keys, Input values, KvLayer layer) {
  require(!space.rows_dropped, "keys and values need every row");
  const Cached kv = cached(space, layer);
  return Store{kv, kv.reader(keys, layer.heads), kv.reader(values, layer.heads)};
}

Op attention(Workspace& space, Input queries, std::optional<std::pair<Input, Input>> fresh,
             KvLayer layer, float scale, Floats sinks, int out, Floats biases) {
  const Cached kv = cached(space, layer);
  const int heads = Reader(space, queries).width / layer.head_dim;
  require(heads % layer.heads == 0 && heads / layer.heads <= kMaxQueries,
          "each KV head serves the same number of query heads, 64 at most");
  const Reader q = kv.reader(queries, heads);
  const Op store = fresh ? store_kv(space, fresh->first, fresh->second, layer) : nullptr;
  const Buffer& buffer = space.buffer(out);
  require(buffer.width == q.width && out != queries.buffer,
          "attention needs an output of its own, as wide as its queries");
  sinks =
      sinks.empty() ? Floats(heads, -std::numeric_limits<float>::infinity()) : padded(sinks, heads);
  require(layer.causal || (fresh && kv.state.pool.window == kMaxPosition),
          "attention in both directions has keys of its own, and keeps them all");
  require(layer.reach > 0, "a query sees its own position");
  const int distances = biases.size() / heads;
  if (!biases.empty()) {
    require(!layer.causal && distances % 2 && biases.size() % heads == 0,
            "biases are for attention in both directions, an odd number for each head");
    biases.resize(biases.size() + kBlock);  // whole blocks are read
  }
  return Attention{kv, q, store, scale, sinks, buffer, biases, distances / 2};
}

}  // namespace chairlift
