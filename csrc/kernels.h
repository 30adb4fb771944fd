// What every instruction set implements, and the layouts that they all share.
//
// Weights, keys and values lie in panels: 16 output channels side by side, four bytes each, one
// cache line per step along the input. A lane only ever adds its own channel, in ascending order,
// so neither the height of a tile nor the split among threads can change a bit of the result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

namespace chairlift {

constexpr int kLine = 64;          // bytes in one step of a panel
constexpr int kPanel = 16;         // channels in a panel
constexpr int kStrip = 64;         // channels in one task; every width is padded to this
constexpr int kRotation = 64;      // inputs mixed by one Hadamard rotation
constexpr int kGroup = 192;        // inputs that share one scale
constexpr int kFeedback = 1536;    // inputs that make up for each other's rounding
constexpr int kStripRows = 192;    // most rows in one matrix task
constexpr int kRun = 256;          // coded inputs whose groups share a factor
constexpr int kCodedGroup = 32;    // activations that share a scale, beside coded weights
constexpr int kBlock = 32;         // tokens in a block of the KV cache
constexpr int kSpan = 8 * kBlock;  // positions in one softmax
constexpr int kMaxHeadDim = 512;   // these two size the attention kernel's stack arrays
constexpr int kMaxQueries = 64;
constexpr int kMaxTaps = 8;        // of a convolution, whose tasks take kStrip channels
constexpr int kMaxKeyDim = 256;    // of the delta rule
constexpr int kStateColumns = 32;  // of a head's state in one task: they stay in the L1 cache

// From int7 to int4 the formats are narrow: a weight plus an activation fits a signed byte.
enum class Format { kFloat32, kBf16, kInt8, kInt7, kInt6, kInt5, kInt4, kCoded };
enum class KvFormat { kFloat32, kInt16, kInt8 };
enum class Source { kFloat32, kBf16, kFloat16, kPacked };

// kClamped also changes the value that it gates, so it only serves in a gated product.
enum class Activation { kNone, kSilu, kGelu, kErfGelu, kSigmoid, kTanh, kClamped };

struct Norm {
  const float* gain;  // null for no normalisation
  float epsilon;
  const float* bias = nullptr;  // with one, the mean is taken out first
};

// Weights that were quantised elsewhere, and keep their values: level * scale + offset.
//
// A run holds its scales, any offsets, and its codes. Scales are a line of factors for the whole
// run, and then lines with each group's own. The codes of 32 inputs take `bits` lines, in planes of
// 8, 4, 2 and 1 bits, the lowest bits first.
struct Coding {
  int bits = 0, group = 0;
  bool has_offsets = false;
  bool whole_factors = false;  // a group's own are int8, or else float16
  int8_t levels[16] = {};      // by code. Past four bits they count up from the first
};

// What an adapter adds to a product: its own few values for each row, times these weights.
struct LowRank {
  const char* weights;    // for each strip, `steps` lines of each panel in turn
  const int32_t* firsts;  // for each panel, the first of the values that it takes
  int steps;
  bool bf16;  // two values a step, or else one
};

struct AdaptedRow {
  const LowRank* term;  // or null
  const float* values;
};

// Rows of activations, in the form that a format multiplies. Quantised rows are cut into runs of
// inputs, and each run of all the rows lies together. So a tile reads one stream, at offsets that
// are constants. A row of floats is one run.
struct Prepared {
  char* first;
  size_t row_stride, run_stride;
};

// Up to a panel of a checkpoint's rows.
struct PackTask {
  Format format;
  Source source;
  const char* rows;
  int count, inputs;
  const float* gains;     // that the activations will take, so the weights lose them; or null
  const float* feedback;  // as Feedback holds it, or null
  char* panel;
};

struct StripTask {
  Format format;
  const Coding* coding;
  const char* weights;   // the strip's first panel
  const char* upcoming;  // the strip that this thread is likely to multiply next
  size_t panel_bytes;
  bool one_panel;  // only that panel, which gives many threads enough tasks
  int inputs;
  Prepared activations;
  int rows;
  const float* bias;  // or null
  Activation gate;    // with one, the strip is 32 gates and then their 32 values
  float scale;
  const float* base;  // added to the scaled result and laid out like it, or null
  float* out;
  size_t out_stride;
  float* sums;                // room for kStripRows rows of a strip
  const AdaptedRow* adapted;  // for each row, or null
  int column;                 // of the strip in its matrix
};

// One KV head of one layer. Within a block lie keys, values, then a scale for each of them.
struct HeadCache {
  char* base;
  size_t block_stride;
  const int32_t* blocks;
  KvFormat format;
  int head_dim;
};

// Turns a head's raw projection into a query or a key.
struct Rotary {
  Norm norm;
  const float* angles;  // `pairs` cosines and then `pairs` sines
  int pairs;
};

struct Query {
  const float* head;
  const float* angles;
  int first, last;      // positions that it sees
  const float* biases;  // added to its score for each position, or null
  float sink;           // a score with no value, or minus infinity
  float* out;           // for its result, or else for a partial result for each of the task's spans
};

// Queries that read the same keys and values in some spans: those of one sequence, or of several
// with a common prefix.
struct AttentionTask {
  HeadCache cache;  // the first query's
  Rotary rotary;    // with each query's own angles
  const Query* queries;
  int count;
  int first_span, end_span;
  bool partial;
  float scale;
  const char* upcoming[kSpan / kBlock];  // blocks that the next task reads, or null
};

// base + scale * activated(x) * factor, up to a whole panel. `factor` and `base` may be null.
struct RowTask {
  const float* x;
  Activation activation;
  const float* factor;
  float scale;
  const float* base;
  float* out;
  int width;
};

// Some columns of a chunk's rows.
struct Columns {
  float* first;
  size_t stride;
};

// One part of a sequence's recurrent state, taken through a chunk token by token.
struct Recurrence {
  char* base;
  size_t block_stride;
  int32_t source;        // the block with the state before the chunk, or -1 for zeros
  const int32_t* saves;  // for each row, the block that gets the state after it, or -1
  int rows, width;
  Columns in, out;
};

struct ConvTask {
  Recurrence run;
  const float* weights;  // a strip of biases, and then one for each tap
  int taps;
  Activation activation;
};

struct DeltaTask {
  Recurrence run;      // over the values
  const float* heads;  // for each row, its query and then its key
  int key_dim;
  Columns decay, beta;
};

struct Kernels {
  void (*pack)(const PackTask&);
  void (*unpack)(Format, const char* panel, int lane, int inputs, float* out);
  void (*decode)(const Coding&, const char* run, int lane, int inputs, float* out);
  void (*widen)(Source, const char* values, int count, float scale, float* out);
  void (*normalise)(const float* row, int width, Norm, float* out);
  void (*activate)(Activation, float* row, int width);
  void (*combine)(const RowTask&);
  void (*prepare)(Format, const float* row, const float* gains, int inputs, Prepared out);
  void (*multiply_strip)(const StripTask&);
  void (*store_kv)(const HeadCache&, Rotary, Norm of_value, int position, const float* key,
                   const float* value);
  void (*attend)(const AttentionTask&);
  void (*merge)(float* partials, int count, int head_dim, float sink, float* out);
  void (*convolve)(const ConvTask&);
  void (*delta_rule)(const DeltaTask&);
  // For error feedback. The panels have a float32 line for each step.
  void (*balance_and_rotate)(const float* row, const float* gains, int count, float* out);
  void (*correlate)(const char* panel, const char* other, int steps, float* out, size_t stride);
  // These take a multiple of kPanel values.
  void (*decay)(float* values, const float* rates, const float* biases, int count);
  void (*soft_cap)(float* values, int count, float cap);
  float (*dot)(const float* a, const float* b, int count);
  float (*maximum)(const float* values, int count);
  float (*exponentiate)(const float* values, int count, float peak, float scale, float* out);
  float (*mass_from)(const float* values, int count, float threshold);
  float (*count_from)(const float* values, int count, float threshold);
  // For measuring the machine.
  void (*read_through)(const char* data, size_t bytes);
  double (*multiply_only)(Format, int rounds);
};

// Static, so that the linker cannot hand baseline code a copy that was built for AVX-512.
static constexpr int ceil_div(int n, int unit) { return (n + unit - 1) / unit; }
static constexpr int round_up(int n, int unit) { return ceil_div(n, unit) * unit; }

static constexpr bool is_narrow(Format format) {
  return Format::kInt7 <= format && format <= Format::kInt4;
}

// An int7 weight takes a whole byte, so that the tiles can read it where it lies.
static constexpr int stored_bits(Format format) {
  return format == Format::kInt6   ? 6
         : format == Format::kInt5 ? 5
         : format == Format::kInt4 ? 4
                                   : 8;
}

// A narrow weight is a level from -bias to bias - 1, and an activation gets the rest of the byte.
static constexpr int level_bias(Format format) {
  return format == Format::kInt7 ? 64 : format == Format::kInt5 ? 16 : 32;
}

// The integer formats put a line of scales before the weights that it belongs to.
static constexpr size_t panel_bytes(Format format, int inputs) {
  const size_t padded = round_up(inputs, kStrip);
  if (format == Format::kFloat32) return padded * kLine;
  if (format == Format::kBf16) return padded / 2 * kLine;
  return (padded / 32 * stored_bits(format) + ceil_div(inputs, kGroup)) * kLine;
}

static constexpr int factor_lines(const Coding& coding, int inputs) {
  return 1 + ceil_div(inputs / coding.group, coding.whole_factors ? 4 : 2);
}

static constexpr size_t coded_bytes(const Coding& coding, int inputs) {
  const auto lines = [&](int count) {
    return count ? (1 + coding.has_offsets) * factor_lines(coding, count) + count / 32 * coding.bits
                 : 0;
  };
  const int padded = round_up(inputs, kStrip);
  return size_t(padded / kRun * lines(kRun) + lines(padded % kRun)) * kLine;
}

// A group of quantised activations. Each chain of products starts from one of `starts`, which takes
// out what is not the product of the levels, such as the weights' bias.
template <int kChains>
struct Quantised {
  int8_t bytes[kGroup];
  float scale;
  int32_t starts[kChains];
};
using ByteActivations = Quantised<12>;
using NarrowActivations = Quantised<3>;

// An odd number of lines, so that what lies this far apart falls into different cache sets.
static constexpr size_t odd_lines(size_t bytes) {
  return ((bytes + kLine - 1) / kLine | 1) * kLine;
}

static constexpr int prepared_runs(Format format, int inputs) {
  if (format == Format::kFloat32 || format == Format::kBf16) return 1;
  return ceil_div(inputs, format == Format::kCoded ? kRun : kGroup);
}

// Of one run of one row.
static constexpr size_t prepared_bytes(Format format, int inputs) {
  if (format == Format::kCoded) return kRun / kCodedGroup * kLine;
  if (format == Format::kInt8) return sizeof(ByteActivations);
  if (is_narrow(format)) return sizeof(NarrowActivations);
  return odd_lines(round_up(inputs, kStrip) * sizeof(float));
}

// Bytes are rotated before they are stored, so their heads are padded to whole rotations.
static constexpr int padded_head(int head_dim, KvFormat format) {
  return round_up(head_dim, format == KvFormat::kInt8 ? kRotation : 2 * kPanel);
}

static constexpr size_t head_block_bytes(int head_dim, KvFormat format) {
  const int bytes = format == KvFormat::kFloat32 ? 4 : format == KvFormat::kInt16 ? 2 : 1;
  return 2 * kBlock * (padded_head(head_dim, format) * bytes + sizeof(float));
}

// A query's softmax over some spans: the weighted values, and then a line for its peak and total.
static constexpr int partial_floats(int head_dim) { return round_up(head_dim, kRotation) + kPanel; }

static constexpr size_t conv_state_bytes(int channels, int taps) {
  return size_t(round_up(channels, kStrip)) * (taps - 1) * sizeof(float);
}

static constexpr size_t delta_state_bytes(int heads, int key_dim, int value_dim) {
  return size_t(heads) * key_dim * round_up(value_dim, kStateColumns) * sizeof(float);
}

}  // namespace chairlift
