// Recurrences run token by token, in a prefill too, and with nothing fused. So neither a chunk's
// boundaries nor the instruction set can change a bit.

constexpr int kRowsAhead = 6;  // a task's rows lie too far apart for the processor to foresee

CHAIRLIFT_INLINE float* state_in(const Recurrence& run, int32_t block) {
  return reinterpret_cast<float*>(run.base + block * run.block_stride);
}

// A row of the input, with zeros up to kWidth.
template <int kWidth>
CHAIRLIFT_INLINE void read_row(const Recurrence& run, int r, float* to) {
  const float* from = run.in.first + r * run.in.stride;
  for (int i = 0; i < kWidth && r + kRowsAhead < run.rows; i += kPanel) {
    __builtin_prefetch(from + kRowsAhead * run.in.stride + i);
    __builtin_prefetch(run.out.first + (r + kRowsAhead) * run.out.stride + i, 1);
  }
  if (run.width == kWidth)
    for (int i = 0; i < kWidth; i += kLanes) store(to + i, load<Floats>(from + i));
  else
    for (int i = 0; i < kWidth; ++i) to[i] = i < run.width ? from[i] : 0.f;
}

template <int kWidth>
CHAIRLIFT_INLINE void write_row(const Recurrence& run, int r, const float* from) {
  float* to = run.out.first + r * run.out.stride;
  if (run.width == kWidth)
    for (int i = 0; i < kWidth; i += kLanes) store(to + i, load<Floats>(from + i));
  else
    for (int i = 0; i < run.width; ++i) to[i] = from[i];
}

void convolve(const ConvTask& task) {
  constexpr int kCount = kStrip / kLanes;
  const Recurrence& run = task.run;
  const int kept = (task.taps - 1) * kStrip;
  alignas(kLine) float row[(1 + kMaxTaps) * kStrip];
  float* latest = row + kStrip;  // each token moves these up by one, and the oldest into `row`
  for (int i = 0; i < kept; i += kLanes)
    store(latest + i, run.source < 0 ? Floats{} : load<Floats>(state_in(run, run.source) + i));
  for (int i = 0; run.source >= 0 && i < kept; i += kPanel)
    __builtin_prefetch(state_in(run, run.source) + 4 * kept + i, 1);  // for a later task
  for (int r = 0; r < run.rows; ++r) {
    read_row<kStrip>(run, r, latest + kept);
    Floats sums[kCount];
    CHAIRLIFT_UNROLL
    for (int c = 0; c < kCount; ++c) sums[c] = load<Floats>(task.weights + c * kLanes);
    for (int tap = 0; tap <= kept; tap += kStrip) {
      CHAIRLIFT_UNROLL
      for (int c = 0; c < kCount; ++c) {
        const Floats x = load<Floats>(latest + tap + c * kLanes);
        sums[c] += x * load<Floats>(task.weights + kStrip + tap + c * kLanes);
        store(latest - kStrip + tap + c * kLanes, x);
      }
    }
    with_activation(task.activation, [&](auto kind) {
      CHAIRLIFT_UNROLL
      for (int c = 0; c < kCount; ++c) store(row + c * kLanes, activated(kind, sums[c]));
    });
    write_row<kStrip>(run, r, row);
    for (int i = 0; run.saves[r] >= 0 && i < kept; i += kLanes)
      store(state_in(run, run.saves[r]) + i, load<Floats>(latest + i));
  }
}

// exp(-rate * softplus(value + bias)), with log(1 + e) as twice the series of atanh(e / (2 + e)).
void decay(float* values, const float* rates, const float* biases, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(values + i) + load<Floats>(biases + i);
    const Floats e = power_of_two(magnitude(x) * -kLog2E), z = e / (2.f + e);
    Floats series = {};
    for (int odd = 13; odd > 0; odd -= 2) series = series * (z * z) + 2.f / odd;
    const Floats softplus = larger(x, Floats{}) + series * z;
    store(values + i, power_of_two(softplus * load<Floats>(rates + i) * -kLog2E));
  }
}

// The state's columns lie in the lanes. One pass over it makes a token's update, its result, and
// what the next token's key recalls.
void delta_rule(const DeltaTask& task) {
  constexpr int kCount = kStateColumns / kLanes;
  const Recurrence& run = task.run;
  const int dim = task.key_dim;
  alignas(kLine) float unsaved[kMaxKeyDim * kStateColumns], row[kStateColumns];
  const float* state = run.source < 0 ? unsaved : state_in(run, run.source);
  if (run.source < 0) __builtin_memset(unsaved, 0, dim * kStateColumns * sizeof(float));
  const auto at = [](int i, int c) { return i * kStateColumns + c * kLanes; };

  Floats recalled[kCount] = {};
  for (int i = 0; i < dim; ++i) {
    CHAIRLIFT_UNROLL
    for (int c = 0; c < kCount; ++c)
      recalled[c] += load<Floats>(state + at(i, c)) * task.heads[dim + i];
  }
  for (int r = 0; r < run.rows; ++r) {
    const float *query = task.heads + size_t(r) * 2 * dim, *key = query + dim;
    const float* next_key = r + 1 < run.rows ? key + 2 * dim : key;
    const float keep = task.decay.first[r * task.decay.stride];
    read_row<kStateColumns>(run, r, row);
    Floats change[kCount], result[kCount] = {};
    CHAIRLIFT_UNROLL
    for (int c = 0; c < kCount; ++c) {
      const Floats miss = load<Floats>(row + c * kLanes) - recalled[c] * keep;
      change[c] = miss * task.beta.first[r * task.beta.stride];
      recalled[c] = Floats{};
    }
    float* updated = run.saves[r] < 0 ? unsaved : state_in(run, run.saves[r]);
    const auto pass = [&](auto fetches) {
      for (int i = 0; i < dim; ++i) {
        const Floats q = splat(query[i]), k = splat(key[i]), next = splat(next_key[i]);
        CHAIRLIFT_UNROLL
        for (int c = 0; c < kCount; ++c) {
          if (fetches && c % kParts == 0) __builtin_prefetch(state + at(dim + i, c), 0, 2);
          const Floats s = load<Floats>(state + at(i, c)) * keep + change[c] * k;
          store(updated + at(i, c), s);
          result[c] += s * q;
          recalled[c] += s * next;
        }
      }
    };
    r ? pass(std::false_type{}) : pass(std::true_type{});  // the next task's state follows this one
    state = updated;
    CHAIRLIFT_UNROLL
    for (int c = 0; c < kCount; ++c) store(row + c * kLanes, result[c]);
    write_row<kStateColumns>(run, r, row);
  }
}
