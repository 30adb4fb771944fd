// Some rows of activations times one strip of a packed matrix. The tiles share the work of fetching
// the next strip, so that memory is read evenly meanwhile.

// Calls run(panels) with as many as a tile of this height takes at once.
template <class Dot, int kRows, class Run>
CHAIRLIFT_INLINE void with_width(const StripTask& task, Run run) {
  if (task.one_panel) return run(std::integral_constant<int, 1>{});
  run(std::integral_constant<int, widest<Dot>(kRows, kStripPanels)>{});
}

CHAIRLIFT_INLINE int panels_of(const StripTask& task) { return task.one_panel ? 1 : kStripPanels; }

// Floating weights have no groups, so a tile keeps its sums in registers from end to end.
template <class Dot, int kRows, int kPanels>
__attribute__((noinline)) void float_product(const StripTask& task, int top, int tile, int tiles) {
  constexpr int kInputsPerLine = std::is_same_v<Dot, FloatDot> ? 1 : 2;
  const int panels = panels_of(task);
  const size_t stride = task.panel_bytes;
  const Runs rows = Runs{task.activations.first, task.activations.row_stride}.from(top);
  alignas(kLine) float sums[kRows * kStrip];
  for (int r = 0; r < kRows; ++r) fetch_output(task, top + r);
  CHAIRLIFT_ROLLED
  for (int p = 0; p < panels; p += kPanels) {
    Lookahead ahead{reinterpret_cast<uintptr_t>(task.upcoming) + p * stride + stride * tile / tiles,
                    size_t(ceil_div(kLine, tiles)), stride};
    Tile<Dot, kRows, kPanels> product;
    product.accumulate(rows, Runs{task.weights, stride}.from(p),
                       round_up(task.inputs, kStrip) / kInputsPerLine, &ahead);
    product.each(
        [&](int r, int c, Floats sum) { store(sums + r * kStrip + p * kPanel + c * kLanes, sum); });
  }
  for (int r = 0; r < kRows; ++r) finish_row(task, sums + r * kStrip, top + r);
}

template <class Dot>
void multiply_floats(const StripTask& task) {
  for_each_tile<Dot>(task.rows, [&](auto height, int top, int tile, int tiles) {
    with_width<Dot, height.value>(task, [&](auto width) {
      float_product<Dot, decltype(height)::value, width.value>(task, top, tile, tiles);
    });
  });
}

// How far a strip has got.
struct Progress {
  const char* activations;  // of the run
  int inputs;
  bool first, last;
  int top;
  Lookahead ahead;
  size_t share;  // bytes of each panel that a tile fetches
};

template <int kRows, int kPanels, class Run>
__attribute__((noinline)) void add_tiles(const StripTask& task, const Run& run, int tiles,
                                         Progress& at) {
  const int panels = panels_of(task);
  for (; tiles > 0; --tiles, at.top += kRows, at.ahead.address += at.share) {
    const Runs rows = Runs{at.activations, Run::kPrepared}.from(at.top);
    float* sums = task.sums + at.top * kStrip;
    for (int i = 0; at.first && i < kRows * kStrip; i += kLanes) store(sums + i, Floats{});
    for (int r = 0; at.last && r < kRows; ++r) fetch_output(task, at.top + r);
    CHAIRLIFT_ROLLED
    for (int p = 0; p < panels; p += kPanels) {
      Lookahead ahead = at.ahead;
      ahead.address += p * ahead.stride;
      run.template add_product<kRows, kPanels>(rows, p, at.inputs, ahead, sums + p * kPanel);
    }
    for (int r = 0; at.last && r < kRows; ++r) finish_row(task, sums + r * kStrip, at.top + r);
  }
}

// Quantised weights are taken a run of inputs at a time. The run is expanded to bytes if it has to
// be, and stays in the L1 cache while all the rows pass it.
template <class Run>
void multiply_by_runs(const StripTask& task) {
  using Dot = typename Run::Dot;
  const int padded = round_up(task.inputs, kStrip), tiles = ceil_div(task.rows, kTallest<Dot>);
  const int height = task.rows / tiles, taller = task.rows % tiles;
  const ptrdiff_t ahead =
      reinterpret_cast<uintptr_t>(task.upcoming) - reinterpret_cast<uintptr_t>(task.weights);
  Run run(task);
  Runs weights{task.weights, task.panel_bytes};
  const char* activations = task.activations.first;
  for (int first = 0; first < padded; first += Run::kInputs) {
    const int inputs = smaller(Run::kInputs, padded - first), bytes = run.bytes(inputs);
    // One tile leaves too little time for fetching, so the expansion asks too.
    run.take(weights, panels_of(task), inputs, tiles == 1 ? ahead : 0);
    const int share = ceil_div(bytes, tiles), fetches = inputs / 4 / kStepsPerFetch + Run::kHeaders;
    const int rounds = ceil_div(share, fetches * kLine);
    const Lookahead next{reinterpret_cast<uintptr_t>(weights.first) + ahead,
                         size_t(ceil_div(share, fetches * rounds)), weights.stride, rounds};
    Progress at{activations, inputs, first == 0, first + inputs == padded, 0, next, size_t(share)};
    const auto add = [&](int rows, int count) {
      with_height<kTallest<Dot>>(rows, [&](auto constant) {
        with_width<Dot, constant.value>(task, [&](auto width) {
          add_tiles<decltype(constant)::value, width.value>(task, run, count, at);
        });
      });
    };
    if (taller) add(height + 1, taller);
    add(height, tiles - taller);
    weights = weights + bytes;
    activations += task.activations.run_stride;
  }
}

template <class Dot>
void multiply_codes(const StripTask& task) {
  if (task.coding->group == kCodedGroup) return multiply_by_runs<CodedRun<Dot, kCodedGroup>>(task);
  multiply_by_runs<CodedRun<Dot, kCodedGroup / 2>>(task);
}

inline void multiply_coded(const StripTask& task) {
#ifdef CHAIRLIFT_DOT_SIGNED
  if (levels_within(*task.coding, SmallCodeDot::kBias)) return multiply_codes<SmallCodeDot>(task);
#endif
  multiply_codes<CodeDot>(task);
}

template <class Narrow>
void multiply_strip(const StripTask& task) {
  switch (task.format) {
    case Format::kFloat32:
      return multiply_floats<FloatDot>(task);
    case Format::kBf16:
      return multiply_floats<Bf16Dot>(task);
    case Format::kInt8:
      return multiply_by_runs<IntegerRun<ByteDot>>(task);
    case Format::kCoded:
      return multiply_coded(task);
    default:
      return multiply_by_runs<IntegerRun<Narrow>>(task);
  }
}
