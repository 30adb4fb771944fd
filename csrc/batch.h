// What goes into a step and what comes out: flat arrays, and the state that each slot keeps.
#pragma once

#include <array>
#include <set>
#include <string>
#include <vector>

#include "sampler.h"

namespace chairlift {

using Ids = std::vector<int32_t>;

constexpr int kMaxPosition = 1 << 24;  // where float32 stops counting exactly

// A run of a step's rows that belongs to one tile of a picture.
struct FeatureRows {
  int first, count, width;
  std::vector<float> values;
  int stand_in;   // the token at which tables are read for them
  int last_seen;  // the position up to which they look ahead, in the layers that let them
};

using Coordinates = std::array<int32_t, 3>;  // a time, a row and a column, for RoPE

// The new tokens of all sequences, one row each, with no padding. A chunk is one sequence's run of
// rows. Its last rows give output: `scored` of them the logprob of the token that follows, and then
// `sampled` of them a new token.
struct Batch {
  Ids tokens;
  Ids lengths, starts, slots, scored, sampled;  // for each chunk
  Ids edits;  // to block tables, in fours: slot, group, index, block
  std::vector<std::pair<int, std::string>> masks;  // for an output, a bit for each allowed token
  std::vector<FeatureRows> features = {};
  // Of the rows from some row on. Any other row's are all its position.
  std::vector<std::pair<int, std::vector<Coordinates>>> coordinates = {};
};

struct Outcome {
  std::vector<Pick> picks;  // for each row with output
  int experts_touched = 0;  // over all layers
  bool keep_logits = false;
  std::vector<float> floats;  // the logits if they are kept, or a model's vectors
};

struct Slot {
  Sampling sampling;
  uint64_t seed = 0;
  int adapter = -1;
  int boundary = 0;  // where its text's second part begins: a pair's second text, or after a prompt
  Ids tokens;
  std::vector<Ids> tables;  // for each group, with -1 where it has no block
};

// A group of layers with equal needs. Index i of a table is the block of tokens from 32 * i on, or,
// if the group is recurrent, the state after token i.
struct Layers {
  int blocks;
  int window;  // positions that a query sees, its own included
  bool recurrent;
};

struct Row {
  const Slot* slot;
  int position;
  int index, length;  // within its chunk, and of it
  int output;         // its place among the picks, or -1
  bool sampled;
  bool waits;  // its chunk starts from a recurrent state that an earlier one writes
  std::string_view mask;
  Coordinates coordinates = {position, position, position};
  const FeatureRows* tile = nullptr;
  const float* features = nullptr;  // its own, among the tile's

  int token() const { return tile ? tile->stand_in : slot->tokens[position]; }
  int in_second_part() const { return position >= slot->boundary; }
};

// Checks all that a step is given, so that no op has to.
class Slots {
 public:
  Slots(int vocabulary, std::vector<Layers> groups) : vocabulary_(vocabulary), groups_(groups) {}

  void open(int index, Sampling sampling, uint64_t seed, Ids tokens, int adapter = -1,
            int boundary = 0);

  // Takes in the batch's tokens and edits. The rows point into the batch and the slots.
  std::vector<Row> lay_out(const Batch& batch);

 private:
  using Written = std::set<std::pair<size_t, int32_t>>;  // recurrent groups and their blocks

  Slot& at(int index);
  void check_tokens(const Ids& tokens) const;
  void edit_tables(const Ids& edits);
  bool check_blocks(Slot& slot, int start, int end, Written& written) const;
  void attach_masks(const Batch& batch, std::vector<Row>& rows) const;
  void attach_pictures(const Batch& batch, std::vector<Row>& rows) const;

  int vocabulary_;
  std::vector<Layers> groups_;
  std::vector<Slot> slots_;
};

}  // namespace chairlift
