// The ops that a program is made of. Each function checks its arguments once, and returns what is
// to be done at every step: the split of that op's work into tasks for the kernels.
#pragma once

#include <functional>
#include <optional>

#include "../matrix.h"
#include "../workspace.h"

namespace chairlift {

using Op = std::function<void()>;
using Weights = std::shared_ptr<Matrix>;

struct NormWeights {
  Floats gain;  // empty for no norm
  float epsilon = 0;
  Floats bias = {};  // a layer norm has one, and an RMS norm none
};

// Some columns of a buffer, normalised on their way into an op, or else activated. A gain that is
// shorter than they are normalises each head by itself.
struct Input {
  int buffer;
  NormWeights norm = {};
  int column = 0;
  int width = 0;  // for all
  Activation activation = Activation::kNone;
};

// The buffer gets the op's result times `scale`, plus the buffer `base` unless that is -1. The two
// may be the same.
struct Output {
  int buffer;
  int base = -1;
  float scale = 1;
};

// What picks a row of a table. A table with one row serves both parts of a text.
enum class Index { kToken, kPosition, kPart };

// Which of a text's rows make its vector.
enum class Pooling { kLast, kFirst, kMean, kMax };

// Rows of a table as they lie in a checkpoint.
struct StoredTable {
  Source source;
  const char* data;
  size_t rows, row_bytes;
};

struct Router {
  Floats weights;
  bool renormalise;
  bool sigmoid = false;    // or else a softmax
  Floats bias = {};        // added to the scores
  Floats preference = {};  // added for choosing only
  Floats scales = {};      // of the final weights
};

// Each of its experts starts a strip, and so do their biases, if any.
struct Stacked {
  Weights matrix;
  Floats bias = {};
};

// One layer's keys and values in the cache. A `rope` of -1 is none.
struct KvLayer {
  Place place;
  KvFormat format;
  int heads, head_dim, rope;
  bool causal = true;        // or else each chunk is a whole text, and its queries see all of it
  int reach = kMaxPosition;  // or only the positions that are less than this far from their own
  bool two_way = false;      // a tile's rows look ahead, as far as the batch says
};

struct alignas(kLine) Line {
  char bytes[kLine];
};

// The adapters that change one matrix.
struct Adapters {
  struct Up {  // as a LowRank reads it
    std::vector<Line> lines;
    Ids firsts;
    bool bf16;
  };

  Ids places;    // for each of the model's adapters, its place here or -1
  Weights down;  // each has `rank` rows, padded to whole strips
  int rank;
  std::vector<Up> up;
};

// Only a coded table may have more columns than `out`.
Op embed(Workspace&, Weights table, int column, float scale, int out, Index = Index::kToken);

// As many columns as `out` has, from the start of each row. The op that `leads` has the whole
// rows read from disk together, so that they are not waited for one by one.
Op lookup(Workspace&, StoredTable, bool leads, float scale, int out, Index = Index::kToken);

// With a `gate`, the matrix alternates 32 gates with their 32 values.
Op linear(Workspace&, Input, Weights, Floats bias, Activation gate, Output,
          std::shared_ptr<Adapters> = {});

// Whatever no matrix product absorbed: the activated input, times a factor as wide or of one value.
Op elementwise(Workspace&, Input, Activation, std::optional<Input> factor, Output);

Op store_kv(Workspace&, Input keys, Input values, KvLayer);

// With no keys and values, it reads those that an earlier op has stored.
// `biases` has a row for each head, with what is added to a score for each distance from the query
// to the key: 0 is in the middle.
Op attention(Workspace&, Input queries, std::optional<std::pair<Input, Input>> keys_and_values,
             KvLayer, float scale, Floats sinks, int out, Floats biases = {});

// `taps` has a row for each channel, which starts with the oldest input's.
Op convolution(Workspace&, Input, Floats taps, Floats bias, Activation, Place, int out);

// `decay` and `beta` have a column for each value head. The norms of queries and keys give their
// size. If `tiled`, value heads take the key heads in turn.
Op delta_rule(Workspace&, Input queries, Input keys, Input values, Input decay, Input beta,
              Floats rates, Floats decay_bias, bool tiled, Place, int out);

// Writes each row's top k experts in ascending order, and then their k weights.
Op route(Workspace&, Input, Router, int out);

Op experts(Workspace&, Input, int routes, int count, Stacked gate_up, Activation, Stacked down,
           Output);

// What each expert's second matrix would be given for the step's rows, each padded to half a strip.
std::vector<Floats> gated_values(Workspace&, Input, int routes, int count, Stacked gate_up,
                                 Activation);

// Once the last state is written, only the rows that give output matter.
Op keep_output_rows(Workspace&, std::vector<int> buffers);

// Leaves one row for each chunk with output. It may leave out the first part of each text.
Op pool_rows(Workspace&, std::vector<int> buffers, Pooling, bool second_part);

// A picture's rows take their features from `column` on, in place of the input or added to it. The
// other rows take the input, so without one every row has to have features.
Op features(Workspace&, std::optional<Input>, int column, bool adds, int out);

// From here on the step has one row for each run of so many. Only `merge` reads the earlier ones.
Op merge_rows(Workspace&, int run);

// Each such run's rows side by side, or their mean.
Op merge(Workspace&, Input, int run, bool mean, int out);

Op concat(Workspace&, Input, Input, int out);
Op clamp(Workspace&, Input, float low, float high, int out);

// Gives out the rows that are left, in place of picks.
Op vectors(Workspace&, Input);

// Makes the logits, and picks from them. A `cap` of 0 is none.
Op logits(Workspace&, Input, Weights table, float scale, float cap);

}  // namespace chairlift
