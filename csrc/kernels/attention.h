// Paged attention. Prefill and decode share it, and both read every key and value from the cache.
//
// Keys are panels whose channels are tokens, and values are panels whose channels are dimensions,
// so both products are the matrix kernel's tile. The softmax moves in spans that are fixed by
// absolute position, which makes a query's result independent of the chunk that it came in.

constexpr int kSpan = 8 * kBlock;
constexpr float kShortMax = 32767.f;

// Float32 keys and values: one to a lane, as they are.
struct ExactCache {
  using Dot = FloatDot;
  using Element = float;
  static constexpr int kDepth = 1;
  static CHAIRLIFT_INLINE Floats widen(Floats sum) { return sum; }

  static CHAIRLIFT_INLINE float encode(const float* values, int count, float, void* out) {
    __builtin_memmove(out, values, count * sizeof(float));
    return 1.f;
  }
};

// Int16 with a scale for each vector: twice the products an instruction, and exact sums. Word i of
// every 32 values holds values i and i + 16.
struct ShortCache {
  using Dot = ShortDot;
  using Element = int16_t;
  static constexpr int kDepth = 2;
  static CHAIRLIFT_INLINE Floats widen(Ints sum) { return to_floats(sum); }

  // `size` maps to the largest int16. It is the length of a query or a key, the sum of the weights
  // and the peak of a value, so that no product of two encoded vectors overflows 32 bits.
  static CHAIRLIFT_INLINE float encode(const float* values, int count, float size, void* out) {
    const bool usable = size > 1e-30f && size < kInfinity;
    const float gain = usable ? kShortMax / size : 0.f;
    for (int first = 0; first < count; first += 2 * kPanel) {
      CHAIRLIFT_UNROLL
      for (int i = 0; i < kPanel; i += kLanes) {
        const Floats low = load<Floats>(values + first + i) * gain + kRounder;
        const Floats high = load<Floats>(values + first + kPanel + i) * gain + kRounder;
        store(static_cast<char*>(out) + 2 * first + 4 * i, join_shorts(Ints(low), Ints(high)));
      }
    }
    return usable ? size / kShortMax : 0.f;
  }
};

template <class Cache>
struct BlockView {
  static constexpr int kValueSteps = kBlock / Cache::kDepth;
  char* keys;
  int dims;

  BlockView(const HeadCache& cache, int position)
      : keys(cache.base + cache.blocks[position / kBlock] * cache.block_stride),
        dims(round_up(cache.head_dim, 2 * kPanel)) {}

  int key_steps() const { return dims / Cache::kDepth; }
  size_t half_bytes() const { return kBlock * (dims * sizeof(typename Cache::Element) + 4); }
  char* values() const { return keys + half_bytes(); }
  float* key_scales() const { return reinterpret_cast<float*>(values()) - kBlock; }
  float* value_scales() const { return reinterpret_cast<float*>(values() + half_bytes()) - kBlock; }
};

CHAIRLIFT_INLINE void copy_head(const float* head, int head_dim, float* out) {
  const int padded = round_up(head_dim, 2 * kPanel);
  for (int i = 0; i < head_dim; ++i) out[i] = head[i];
  for (int i = head_dim; i < padded; ++i) out[i] = 0.f;
}

// Normalises, turns and encodes a query or a key, and returns its scale.
template <class Cache>
inline float encode_head(const float* head, int head_dim, Rotary rotary, void* out) {
  const int dims = round_up(head_dim, 2 * kPanel), pairs = rotary.pairs;
  float x[kMaxHeadDim];
  copy_head(head, head_dim, x);
  if (rotary.norm.gain) normalise(x, head_dim, rotary.norm, x);
  for (int i = 0; i < pairs; ++i) {
    const float a = x[i], b = x[pairs + i], cos = rotary.angles[i], sin = rotary.angles[pairs + i];
    x[i] = a * cos - b * sin;
    x[pairs + i] = b * cos + a * sin;
  }
  return Cache::encode(x, dims, __builtin_sqrtf(sum_of_squares(x, dims)), out);
}

template <class Cache>
void store_kv_in(const HeadCache& cache, Rotary rotary, int position, const float* key,
                 const float* value) {
  using Element = typename Cache::Element;
  const BlockView<Cache> block(cache, position);
  const int token = position % kBlock;
  Element encoded[kMaxHeadDim];

  block.key_scales()[token] = encode_head<Cache>(key, cache.head_dim, rotary, encoded);
  char* lane = block.keys + token / kPanel * block.key_steps() * kLine + token % kPanel * 4;
  for (int step = 0; step < block.key_steps(); ++step)
    store(lane + step * kLine, load<int32_t>(encoded + step * Cache::kDepth));

  float x[kMaxHeadDim];
  copy_head(value, cache.head_dim, x);
  const float peak = max_of(block.dims, [&](int i) { return magnitude(load<Floats>(x + i)); });
  block.value_scales()[token] = Cache::encode(x, block.dims, peak, encoded);
  constexpr int kSteps = block.kValueSteps, kDepth = Cache::kDepth;
  char* line = block.values() + token % kSteps * kLine + token / kSteps * sizeof(Element);
  for (int panel = 0; panel < block.dims / kPanel; ++panel) {
    const Element* from = encoded + panel / kDepth * kDepth * kPanel + panel % kDepth;
    for (int i = 0; i < kPanel; ++i) store(line + panel * kSteps * kLine + 4 * i, from[i * kDepth]);
  }
}

// One query's softmax so far.
struct Query {
  alignas(kLine) char encoded[kMaxHeadDim * sizeof(float) + kLine];
  float weighted[kMaxHeadDim];
  float scale, peak, total;
  int begin, end;  // the positions that it sees
};

// A tile of queries against the blocks of one span from `begin` up to position `end`.
template <class Cache, int kRows>
struct SpanTile {
  using Dot = typename Cache::Dot;
  using Block = BlockView<Cache>;
  static constexpr int kPanels = widest<Dot>(kRows, 2);

  const HeadCache& cache;
  Query* queries;
  int begin, end;
  alignas(kLine) float scores[kRows][kSpan];
  alignas(kLine) typename Cache::Element weights[kRows][kSpan];
  float decay[kRows], weight_scale[kRows];

  SpanTile(const HeadCache& cache, Query* queries, int begin, int end)
      : cache(cache), queries(queries), begin(begin), end(end) {}

  // While keys are read, fetch the same block's values; while those are, the next span's keys.
  CHAIRLIFT_INLINE void score() {
    for (int position = begin; position < end; position += kBlock) {
      const Block block(cache, position);
      for (int p = 0; p < kBlock / kPanel; p += kPanels) {
        const Runs keys = Runs{block.keys, size_t(block.key_steps()) * kLine}.from(p);
        Lookahead ahead{reinterpret_cast<uintptr_t>(keys.first) + block.half_bytes(), kLine};
        Tile<Dot, kRows, kPanels> tile;
        tile.accumulate({queries->encoded, sizeof(Query)}, keys, block.key_steps(), ahead);
        tile.each([&](int r, int c, auto sum) {
          const int token = p * kPanel + c * kLanes;
          store(&scores[r][position - begin + token],
                Cache::widen(sum) * load<Floats>(block.key_scales() + token));
        });
      }
    }
  }

  CHAIRLIFT_INLINE void softmax() {
    const int count = round_up(end - begin, kBlock);
    float value_scales[kSpan];
    for (int i = 0; i < count; i += kBlock)
      __builtin_memcpy(value_scales + i, Block(cache, begin + i).value_scales(), kBlock * 4);
    CHAIRLIFT_ROLLED
    for (int r = 0; r < kRows; ++r) {
      Query& query = queries[r];
      float* row = scores[r];
      for (int i = 0; i < smaller(query.begin - begin, count); ++i) row[i] = -kInfinity;
      for (int i = larger(query.end - begin, 0); i < count; ++i) row[i] = -kInfinity;
      const float peak = larger(maximum(row, count), query.peak);
      decay[r] = power_of_two(splat((query.peak - peak) * (query.scale * kLog2E)))[0];
      query.total = query.total * decay[r] + exponentiate(row, count, peak, query.scale, row);
      query.peak = peak;
      const float size = sum_of(count, [&](int i) {
        const Floats weight = load<Floats>(row + i) * load<Floats>(value_scales + i);
        store(row + i, weight);
        return weight;
      });
      weight_scale[r] = Cache::encode(row, count, size, weights[r]);
    }
  }

  CHAIRLIFT_INLINE void mix() {
    constexpr size_t kPanelBytes = Block::kValueSteps * kLine;
    const int last = queries[kRows - 1].end - 1;
    for (int p = 0; p * kPanel < cache.head_dim; p += kPanels) {
      Tile<Dot, kRows, kPanels> tile;
      for (int position = begin; position < end; position += kBlock) {
        const Runs rows{reinterpret_cast<const char*>(&weights[0][position - begin]),
                        sizeof weights[0]};
        const Block next(cache, smaller(position + kSpan, last));
        Lookahead ahead{reinterpret_cast<uintptr_t>(next.keys) + p * kPanelBytes, kLine};
        // Past `end` lie another request's old floats, and zero times one of those may be NaN.
        tile.accumulate(rows, Runs{Block(cache, position).values(), kPanelBytes}.from(p),
                        smaller(Block::kValueSteps, end - position), ahead);
      }
      tile.each([&](int r, int c, auto sum) {
        float* weighted = queries[r].weighted + p * kPanel + c * kLanes;
        store(weighted, load<Floats>(weighted) * decay[r] + Cache::widen(sum) * weight_scale[r]);
      });
    }
  }

  __attribute__((noinline)) void run() {
    score();
    softmax();
    mix();
  }
};

template <class Cache>
void attend_in(const AttentionTask& task) {
  const int head_dim = task.cache.head_dim, rows = task.tokens * task.heads;
  Query queries[kMaxQueries];
  for (int r = 0; r < rows; ++r) {
    const int token = r / task.heads;
    Rotary rotary = task.rotary;
    rotary.angles += size_t(token) * 2 * rotary.pairs;
    const float* head = task.queries + token * task.query_stride + r % task.heads * head_dim;
    Query& query = queries[r];
    query.scale = task.scale * encode_head<Cache>(head, head_dim, rotary, query.encoded);
    query.peak = -0x1p100f;
    query.total = 0.f;
    query.end = task.position + token + 1;
    query.begin = larger(query.end - task.window, 0);
    for (int i = 0; i < round_up(head_dim, 2 * kPanel); ++i) query.weighted[i] = 0.f;
  }
  const int earliest = larger(task.position + 1 - task.window, 0);
  for (int span = earliest / kSpan * kSpan; span < task.position + task.tokens; span += kSpan) {
    for_each_tile<typename Cache::Dot>(rows, [&](auto height, int first, int, int) {
      const int begin = larger(span, queries[first].begin / kBlock * kBlock);
      const int end = smaller(span + kSpan, queries[first + height.value - 1].end);
      if (begin < end) SpanTile<Cache, height.value>(task.cache, queries + first, begin, end).run();
    });
  }
  for (int r = 0; r < rows; ++r) {
    float* out = task.out + r / task.heads * task.out_stride + r % task.heads * head_dim;
    const float inverse = 1.f / queries[r].total;
    for (int i = 0; i < head_dim; ++i) out[i] = queries[r].weighted[i] * inverse;
  }
}

void store_kv(const HeadCache& cache, Rotary rotary, int position, const float* key,
              const float* value) {
  if (cache.quantised) return store_kv_in<ShortCache>(cache, rotary, position, key, value);
  store_kv_in<ExactCache>(cache, rotary, position, key, value);
}

void attend(const AttentionTask& task) {
  task.cache.quantised ? attend_in<ShortCache>(task) : attend_in<ExactCache>(task);
}
