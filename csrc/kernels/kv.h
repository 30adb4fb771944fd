// How keys and values lie in the cache. Keys are panels whose channels are tokens, and values are
// panels whose channels are dimensions, so both of attention's products are the matrix kernel's
// tile.

constexpr float kShortMax = 32767.f;

// Float32 keys and values: one to a lane, as they are.
struct ExactCache {
  using Dot = FloatDot;
  using Element = float;  // of queries and of attention weights
  static constexpr KvFormat kFormat = KvFormat::kFloat32;
  static constexpr int kDepth = 1;  // elements in a word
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
  static constexpr KvFormat kFormat = KvFormat::kInt16;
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

// Two words of int16 in one, byte by byte. Keys and queries are rotated, since a few of a key's
// dimensions are far larger than the rest.
struct ByteCache : ShortCache {
  using Dot = WidenedDot;
  static constexpr KvFormat kFormat = KvFormat::kInt8;
};

template <class Cache>
struct BlockView {
  static constexpr int kStored = Cache::kDepth * Cache::Dot::kPasses;  // in a word
  static constexpr int kValueSteps = kBlock / kStored;
  char* keys;
  int dims;

  BlockView(const HeadCache& cache, unsigned position)
      : keys(cache.base + cache.blocks[position / kBlock] * cache.block_stride),
        dims(padded_head(cache.head_dim, Cache::kFormat)) {}

  int key_steps() const { return dims / kStored; }
  size_t half_bytes() const { return kBlock * (key_steps() + 1) * size_t{4}; }
  char* values() const { return keys + half_bytes(); }
  float* key_scales() const { return reinterpret_cast<float*>(values()) - kBlock; }
  float* value_scales() const { return reinterpret_cast<float*>(values() + half_bytes()) - kBlock; }
};

// Normalises it on the way, and returns its padded length.
template <class Cache>
CHAIRLIFT_INLINE int copy_head(const float* head, int head_dim, Norm norm, float* out) {
  const int padded = padded_head(head_dim, Cache::kFormat);
  if (head_dim <= 0 || padded < head_dim) __builtin_unreachable();
  int i = 0;
  for (; i + kLanes <= head_dim; i += kLanes) store(out + i, load<Floats>(head + i));
  for (; i < padded; ++i) out[i] = i < head_dim ? head[i] : 0.f;
  if (norm.gain) normalise(out, head_dim, norm, out);
  return padded;
}

// Normalises and turns a query or a key, and returns its padded length.
template <class Cache>
inline int turn_head(const float* head, int head_dim, Rotary rotary, float* __restrict x) {
  const int dims = copy_head<Cache>(head, head_dim, rotary.norm, x), pairs = rotary.pairs;
  for (int i = 0; i < pairs; ++i) {
    const float a = x[i], b = x[pairs + i], cos = rotary.angles[i], sin = rotary.angles[pairs + i];
    x[i] = a * cos - b * sin;
    x[pairs + i] = b * cos + a * sin;
  }
  for (int i = 0; Cache::kFormat == KvFormat::kInt8 && i < dims; i += kRotation)
    rotate(x + i, x + i);
  return dims;
}

CHAIRLIFT_INLINE float length_of(const float* x, int dims) {
  return __builtin_sqrtf(sum_of_squares(x, dims));
}

CHAIRLIFT_INLINE float peak_of(const float* x, int dims) {
  return max_of(dims, [&](int i) { return magnitude(load<Floats>(x + i)); });
}

template <class Cache>
void store_key(const HeadCache& cache, Rotary rotary, int position, const float* key) {
  constexpr bool kBytes = Cache::kFormat == KvFormat::kInt8;
  const BlockView<Cache> block(cache, position);
  const int token = position % kBlock;
  float x[kMaxHeadDim];
  uint32_t words[kMaxHeadDim];
  const int dims = turn_head<Cache>(key, cache.head_dim, rotary, x);
  const float size = kBytes ? peak_of(x, dims) * (kShortMax / 127) : length_of(x, dims);
  block.key_scales()[token] = Cache::encode(x, dims, size, words) / (kBytes ? kRotation : 1);
  char* lane = block.keys + token / kPanel * block.key_steps() * kLine + token % kPanel * 4;
  for (int step = 0; step < block.key_steps(); ++step) {
    const auto bytes = [&](int pass) { return (words[2 * step + pass] & 0x00ff00ff) << 8 * pass; };
    store(lane + step * kLine, kBytes ? bytes(0) | bytes(1) : words[step]);
  }
}

template <class Cache>
void store_value(const HeadCache& cache, Norm norm, int position, const float* value) {
  constexpr int kDepth = Cache::kDepth, kPasses = Cache::Dot::kPasses, kWords = kBlock / kDepth;
  const BlockView<Cache> block(cache, position);
  const int token = position % kBlock;
  float x[kMaxHeadDim];
  typename Cache::Element encoded[kMaxHeadDim];
  const int dims = copy_head<Cache>(value, cache.head_dim, norm, x);
  // Queries that do not see this position give it a weight of zero, which has to leave nothing.
  for (int i = 0; i < dims; i += kLanes)
    store(x + i, magnitude(load<Floats>(x + i)) < kInfinity ? load<Floats>(x + i) : Floats{});
  const float size = peak_of(x, dims) * (kPasses == 2 ? kShortMax / 127 : 1);
  block.value_scales()[token] = Cache::encode(x, dims, size, encoded);
  char* line =
      block.values() + token % kWords / kPasses * kLine + token / kWords * 2 + token % kPasses;
  for (int panel = 0; panel < dims / kPanel; ++panel, line += block.kValueSteps * kLine) {
    const auto* from = encoded + panel / kDepth * kDepth * kPanel + panel % kDepth;
    for (int i = 0; i < kPanel; ++i) {
      if constexpr (kPasses == 2)
        line[4 * i] = char(from[i * kDepth]);
      else
        store(line + 4 * i, from[i * kDepth]);
    }
  }
}

template <class Work>
CHAIRLIFT_INLINE void with_cache(KvFormat format, Work work) {
  if (format == KvFormat::kInt16) return work(ShortCache{});
  format == KvFormat::kInt8 ? work(ByteCache{}) : work(ExactCache{});
}

void store_kv(const HeadCache& cache, Rotary rotary, Norm of_value, int position, const float* key,
              const float* value) {
  with_cache(cache.format, [&](auto kind) {
    store_key<decltype(kind)>(cache, rotary, position, key);
    store_value<decltype(kind)>(cache, of_value, position, value);
  });
}
