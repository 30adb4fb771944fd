// From a strip's sums to its output: an adapter's term, the bias, the gate, the scale and the base.

constexpr int kStripPanels = kStrip / kPanel;

CHAIRLIFT_INLINE void add_to(float* out, Floats term) { store(out, load<Floats>(out) + term); }

CHAIRLIFT_INLINE int outputs_of(const StripTask& task) {
  return task.one_panel ? kPanel : task.gate == Activation::kNone ? kStrip : kStrip / 2;
}

CHAIRLIFT_INLINE const char* low_rank_strip(const StripTask& task, const LowRank& term) {
  return term.weights + size_t(task.column / kStrip) * term.steps * kStripPanels * kLine;
}

// Unfused, so that every instruction set agrees.
template <int kPanels, bool kBf16>
void add_low_rank(const StripTask& task, AdaptedRow row, float* sums) {
  const LowRank& term = *row.term;
  const char* line = low_rank_strip(task, term) + task.column % kStrip / kPanel * kLine;
  const float* values[kPanels];
  for (int p = 0; p < kPanels; ++p) values[p] = row.values + term.firsts[task.column / kPanel + p];
  Floats totals[kPanels * kParts] = {};
  for (int step = 0; step < term.steps; ++step, line += kStripPanels * kLine) {
    CHAIRLIFT_UNROLL
    for (int c = 0; c < kPanels * kParts; ++c) {
      const Ints w = load<Ints>(line + c * sizeof(Ints));
      const float* x = values[c / kParts] + step * (1 + kBf16);
      totals[c] +=
          kBf16 ? low_bf16(w) * splat(x[0]) + high_bf16(w) * splat(x[1]) : Floats(w) * splat(x[0]);
    }
  }
  CHAIRLIFT_UNROLL
  for (int c = 0; c < kPanels * kParts; ++c) add_to(sums + c * kLanes, totals[c]);
}

// The rows of a strip's output lie far apart. Waiting for them at the end cost a tenth of a
// prefill.
CHAIRLIFT_INLINE void fetch_output(const StripTask& task, int row) {
  for (int i = 0; i < outputs_of(task); i += kPanel)
    __builtin_prefetch(task.out + row * task.out_stride + i, 1);
  const LowRank* term = task.adapted ? task.adapted[row].term : nullptr;
  if (term && (!row || term != task.adapted[row - 1].term))
    for (int i = 0; i < term->steps * kStripPanels; ++i)
      __builtin_prefetch(low_rank_strip(task, *term) + i * kLine, 0, 2);
}

CHAIRLIFT_INLINE void finish_row(const StripTask& task, float* sums, int row) {
  const size_t offset = row * task.out_stride;
  if (const LowRank* term = task.adapted ? task.adapted[row].term : nullptr) {
    const auto wide =
        term->bf16 ? add_low_rank<kStripPanels, true> : add_low_rank<kStripPanels, false>;
    const auto single = term->bf16 ? add_low_rank<1, true> : add_low_rank<1, false>;
    (task.one_panel ? single : wide)(task, task.adapted[row], sums);
  }
  for (int i = 0; task.bias && i < (task.one_panel ? kPanel : kStrip); i += kLanes)
    add_to(sums + i, load<Floats>(task.bias + i));
  const bool has_gate = task.gate != Activation::kNone;
  const float *base = task.base, scale = task.scale;
  float* out = task.out + offset;
  for (int i = 0, count = outputs_of(task); i < count; i += kLanes) {
    Floats x = load<Floats>(sums + i);
    if (has_gate) x = gated(task.gate, x, load<Floats>(sums + kStrip / 2 + i));
    store(out + i, base ? load<Floats>(base + offset + i) + x * scale : x * scale);
  }
}
