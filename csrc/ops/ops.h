// The ops that a program is made of. Each function checks its arguments once, and returns what is
// to be done at every step: the split of that op's work into tasks for the kernels.
#pragma once

#include <functional>

#include "../matrix.h"
#include "../workspace.h"

namespace chairlift {

using Op = std::function<void()>;
using Weights = std::shared_ptr<Matrix>;

struct RmsNorm {
  Floats gain;  // empty for no norm
  float epsilon = 0;
};

// A buffer, normalised on its way into an op.
struct Input {
  int buffer;
  RmsNorm norm = {};
};

// The buffer gets the op's result times `scale`, plus the buffer `base` unless that is -1. The two
// may be the same.
struct Output {
  int buffer;
  int base = -1;
  float scale = 1;
};

// Heads that lie side by side in a buffer. Each is normalised by itself.
struct Heads {
  int buffer, column, count;
  RmsNorm norm = {};
};

Op embed(Workspace&, Weights table, float scale, int out);

// With a `gate`, the matrix alternates 32 gates with their 32 values.
Op linear(Workspace&, Input, Weights, Floats bias, Activation gate, Output);

// Whatever no matrix product absorbed: the activated input, times the buffer `factor` unless -1.
Op elementwise(Workspace&, Input, Activation, int factor, Output);

// A `rope` of -1 is none, and a `window` of 0 is the whole context.
Op attention(Workspace&, Heads queries, Heads keys, Heads values, int head_dim, int rope,
             float scale, int window, KvFormat, int out);

// Writes each row's top k experts in ascending order, and then their k weights.
Op route(Workspace&, Input, Floats router, bool renormalise, int out);

// Each matrix holds `count` experts one after another, padded to whole strips.
Op experts(Workspace&, Input, int routes, int count, Weights gate_up, Activation, Weights down,
           Output);

// Once the last keys and values are stored, only the rows that give output matter.
Op keep_output_rows(Workspace&, std::vector<int> buffers);

// Makes the logits, and picks from them.
Op logits(Workspace&, Input, Weights table, float scale);

}  // namespace chairlift
