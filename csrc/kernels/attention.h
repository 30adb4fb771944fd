// Paged attention. Prefill and decode share it, and both read every key and value from the cache.
//
// Each span, fixed by absolute position, gets a softmax of its own, and those are merged in order.
// So a query's result depends neither on its chunk nor on which task took which span.

struct EncodedQuery {
  alignas(kLine) char elements[kMaxHeadDim * sizeof(float)];
  float scale;
  int begin, end;  // the positions that it sees
  const float* biases;
};

// A view of `partial_floats` floats. The peak is a power of two's exponent.
struct Partial {
  float* weighted;
  int head_dim;

  float& peak() const { return weighted[round_up(head_dim, kRotation)]; }
  float& total() const { return (&peak())[1]; }

  void absorb(Partial next) const {
    const float higher = larger(peak(), next.peak());
    const float keep = power_of_two(splat(peak() - higher))[0];
    const float take = power_of_two(splat(next.peak() - higher))[0];
    for (int i = 0; i < head_dim; i += kLanes)
      store(weighted + i,
            load<Floats>(weighted + i) * keep + load<Floats>(next.weighted + i) * take);
    total() = total() * keep + next.total() * take;
    peak() = higher;
  }

  void finish(float sink, float* __restrict out) const {
    if (sink > -kInfinity)
      total() += power_of_two(splat(smaller(sink * kLog2E - peak(), 120.f)))[0];
    const float inverse = 1.f / total();
    for (int i = 0; i < head_dim; ++i) out[i] = weighted[i] * inverse;
  }
};

// Gives the scores from `first` up to `end` no weight.
CHAIRLIFT_INLINE void hide(float* scores, int first, int end) {
  Ints lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int i = first / kLanes * kLanes; i < end; i += kLanes) {
    const Ints hidden = (lanes + i >= first) & (lanes + i < end);
    store(scores + i, hidden ? splat(-kInfinity) : load<Floats>(scores + i));
  }
}

// A tile of queries against the blocks of one span from `begin` up to position `end`.
template <class Cache, int kRows>
struct SpanTile {
  using Dot = typename Cache::Dot;
  using Block = BlockView<Cache>;
  static constexpr int kPanels = widest<Dot>(kRows, 2);

  const HeadCache cache;
  const EncodedQuery* queries;
  const Partial* results;
  const int begin, end;
  const char* const* upcoming;  // or null
  alignas(kLine) float scores[kRows][kSpan];
  alignas(kLine) float value_scales[kSpan];
  alignas(kLine) typename Cache::Element weights[kRows][kSpan];
  float weight_scale[kRows];

  SpanTile(const HeadCache& cache, const EncodedQuery* queries, const Partial* results, int begin,
           int end, const char* const* upcoming)
      : cache(cache),
        queries(queries),
        results(results),
        begin(begin),
        end(end),
        upcoming(upcoming) {}

  // Blocks are too short for the processor to see them coming, so each asks for one of the next
  // task.
  CHAIRLIFT_INLINE void fetch(int position, size_t from, size_t bytes) const {
    if (const char* block = upcoming ? upcoming[(position - begin) / kBlock] : nullptr)
      for (size_t at = from; at < from + bytes; at += kLine) __builtin_prefetch(block + at, 0, 2);
  }

  __attribute__((noinline)) void score() {
    for (int position = begin; position < end; position += kBlock) {
      const Block block(cache, position);
      fetch(position, 0, block.half_bytes());
      for (int p = 0; p < kBlock / kPanel; p += kPanels) {
        const Runs keys = Runs{block.keys, size_t(block.key_steps()) * kLine}.from(p);
        Tile<Dot, kRows, kPanels> tile;
        tile.template accumulate<4>({queries->elements, sizeof *queries}, keys, block.key_steps());
        const float* scales = block.key_scales() + p * kPanel;
        float* out = &scores[0][position - begin + p * kPanel];
        tile.each([&](int r, int c, auto sum) {
          store(out + r * kSpan + c * kLanes,
                Cache::widen(sum) * load<Floats>(scales + c * kLanes));
        });
      }
      __builtin_memcpy(value_scales + position - begin, block.value_scales(), kBlock * 4);
    }
  }

  __attribute__((noinline)) void softmax() {
    const int count = round_up(end - begin, kBlock);
    for (int i = end - begin; i < count; ++i) value_scales[i] = 0;
    float peaks[kRows], gains[kRows], sizes[kRows];
    for (int r = 0; r < kRows; ++r) {
      float* row = scores[r];
      const float scale = queries[r].scale, *biases = queries[r].biases;
      for (int i = 0; biases && i < count; i += kLanes)
        store(row + i, load<Floats>(row + i) * scale + load<Floats>(biases + begin + i));
      gains[r] = biases ? kLog2E : scale * kLog2E;
      hide(row, 0, smaller(queries[r].begin - begin, count));
      hide(row, larger(queries[r].end - begin, 0), count);
      peaks[r] = max_of(count, [&](int i) { return load<Floats>(row + i); });
    }
    CHAIRLIFT_ROLLED
    for (int r = 0; r < kRows; ++r) {
      const float gain = gains[r], peak = peaks[r];
      float* row = scores[r];
      Floats weighted[kParts] = {};
      results[r].peak() = peak * gain;
      results[r].total() = sum_of(count, [&](int i) {
        const Floats weight =
            power_of_two<Cache::kDepth == 2>((load<Floats>(row + i) - peak) * gain);
        const Floats scaled = weight * load<Floats>(value_scales + i);
        store(row + i, scaled);
        weighted[unsigned(i) / kLanes % kParts] += scaled;
        return weight;
      });
      sizes[r] = sum_of(kPanel, [&](int i) { return weighted[i / kLanes]; });
    }
    for (int r = 0; r < kRows; ++r)
      weight_scale[r] = Cache::encode(scores[r], count, sizes[r], weights[r]);
  }

  __attribute__((noinline)) void mix() {
    constexpr size_t kPanelBytes = Block::kValueSteps * kLine;
    for (int p = 0; p * kPanel < cache.head_dim; p += kPanels) {
      Tile<Dot, kRows, kPanels> tile;
      for (int position = begin; position < end; position += kBlock) {
        const Block block(cache, position);
        const Runs rows{reinterpret_cast<const char*>(&weights[0][position - begin]),
                        sizeof weights[0]};
        const Runs values = Runs{block.values(), kPanelBytes}.from(p);
        fetch(position, values.first - block.keys, kPanels * kPanelBytes + 2 * kLine);
        tile.template accumulate<4>(rows, values, Block::kValueSteps);
      }
      tile.each([&](int r, int c, auto sum) {
        store(results[r].weighted + p * kPanel + c * kLanes, Cache::widen(sum) * weight_scale[r]);
      });
    }
  }
};

template <class Cache>
struct Attender {
  static constexpr int kFloats = partial_floats(kMaxHeadDim);
  // A span's keys and values overflow the L1 cache, and a taller tile reads them less often.
  static constexpr int kDouble = 12;
  const AttentionTask& task;
  const int head_dim = task.cache.head_dim;
  EncodedQuery queries[kMaxQueries];
  alignas(kLine) float merged[kMaxQueries][kFloats];

  explicit Attender(const AttentionTask& task) : task(task) {}

  void encode(const Query& given, EncodedQuery& query) const {
    float x[kMaxHeadDim];
    const Rotary rotary{task.rotary.norm, given.angles, task.rotary.pairs};
    const int dims = turn_head<Cache>(given.head, head_dim, rotary, x);
    query.scale = task.scale * Cache::encode(x, dims, length_of(x, dims), query.elements);
    query.end = given.last + 1;
    query.begin = given.first;
    query.biases = given.biases;
  }

  // A query's first span starts its merged result, and each later one is absorbed into that.
  template <int kRows>
  void take_span(int span, int first) {
    alignas(kLine) float latest[kRows][kFloats];
    Partial results[kRows];
    bool absorbs[kRows];
    int begin = (span + 1) * kSpan, end = 0;
    for (int r = 0; r < kRows; ++r) {
      const EncodedQuery& query = queries[first + r];
      const bool sees = query.begin < (span + 1) * kSpan && query.end > span * kSpan;
      absorbs[r] = sees && !task.partial && query.begin < span * kSpan;
      results[r] = {latest[r], head_dim};
      if (!sees) continue;
      const size_t place = size_t(span - task.first_span) * partial_floats(head_dim);
      if (!absorbs[r])
        results[r].weighted =
            task.partial ? task.queries[first + r].out + place : merged[first + r];
      begin = smaller(begin, larger(span * kSpan, query.begin / kBlock * kBlock));
      end = larger(end, smaller((span + 1) * kSpan, query.end));
    }
    if (begin >= end) return;
    SpanTile<Cache, kRows> tile(task.cache, queries + first, results, begin, end,
                                first ? nullptr : task.upcoming);
    tile.score();
    tile.softmax();
    tile.mix();
    for (int r = 0; r < kRows; ++r)
      if (absorbs[r]) Partial{merged[first + r], head_dim}.absorb(results[r]);
  }

  // Queries and results lie a row apart, and often in another core's cache.
  void run() {
    for (int r = 0; r < task.count; ++r) {
      for (int i = 0; i < head_dim; i += kPanel) {
        __builtin_prefetch(task.queries[r].head + i);
        __builtin_prefetch(task.queries[r].out + i, 1);
      }
    }
    for (int r = 0; r < task.count; ++r) encode(task.queries[r], queries[r]);
    for (int span = task.first_span; span < task.end_span; ++span) {
      int done = 0;
      if constexpr (kDouble * 2 * kParts <= Cache::Dot::kRegisters)
        for (; done + kDouble <= task.count; done += kDouble) take_span<kDouble>(span, done);
      for_each_tile<typename Cache::Dot>(task.count - done, [&](auto height, int first, int, int) {
        this->template take_span<height.value>(span, done + first);
      });
    }
    for (int r = 0; !task.partial && r < task.count; ++r)
      Partial{merged[r], head_dim}.finish(task.queries[r].sink, task.queries[r].out);
  }
};

void attend(const AttentionTask& task) {
  with_cache(task.cache.format, [&](auto kind) { Attender<decltype(kind)>(task).run(); });
}

void merge(float* partials, int count, int head_dim, float sink, float* out) {
  const Partial merged{partials, head_dim};
  for (int i = 1; i < count; ++i)
    merged.absorb({partials + size_t(i) * partial_floats(head_dim), head_dim});
  merged.finish(sink, out);
}
