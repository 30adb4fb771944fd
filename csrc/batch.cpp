#include "batch.h"

#include <algorithm>

#include "require.h"

namespace chairlift {

void Slots::open(int index, Sampling sampling, uint64_t seed, Ids tokens, int adapter,
                 int boundary) {
  require(index >= 0 && index < 1 << 16, "there are at most 65,536 slots");
  check_tokens(tokens);
  for (const auto& [token, bias] : sampling.logit_bias) check_tokens({token});
  for (const auto& [run, bias] : sampling.sequence_bias) {
    require(!run.empty(), "a biased run has no tokens");
    check_tokens(run);
  }
  slots_.resize(std::max<size_t>(slots_.size(), index + 1));
  slots_[index] = {std::move(sampling),
                   seed,
                   adapter,
                   boundary,
                   std::move(tokens),
                   std::vector<Ids>(groups_.size())};
}

std::vector<Row> Slots::lay_out(const Batch& batch) {
  for (const Ids* each : {&batch.starts, &batch.slots, &batch.scored, &batch.sampled})
    require(each->size() == batch.lengths.size(), "the chunks' arrays differ in length");
  require(batch.tokens.size() <= 1 << 20, "a step has at most 1,048,576 rows");
  check_tokens(batch.tokens);
  edit_tables(batch.edits);

  std::vector<Row> rows;
  rows.reserve(batch.tokens.size());
  int outputs = 0;
  Written written;
  for (size_t chunk = 0; chunk < batch.lengths.size(); ++chunk) {
    Slot& slot = at(batch.slots[chunk]);
    const int length = batch.lengths[chunk], start = batch.starts[chunk];
    const int scored = batch.scored[chunk], sampled = batch.sampled[chunk];
    require(length > 0 && size_t(length) <= batch.tokens.size() - rows.size(),
            "a chunk has no tokens, or more than the batch");
    require(start >= 0 && size_t(start) <= slot.tokens.size() && start <= kMaxPosition - length,
            "a chunk starts within its sequence, and ends below position 16,777,216");
    require(scored >= 0 && sampled >= 0 && scored <= length - sampled, "more outputs than rows");
    const size_t end = start + length;
    const bool waits = check_blocks(slot, start, end, written);
    slot.tokens.resize(std::max(slot.tokens.size(), end));
    std::copy_n(batch.tokens.begin() + rows.size(), length, slot.tokens.begin() + start);
    require(!scored || end - sampled < slot.tokens.size(), "a scored row has no next token");
    for (int index = 0; index < length; ++index) {
      const int output = index >= length - sampled - scored ? outputs++ : -1;
      rows.push_back(
          {&slot, start + index, index, length, output, index >= length - sampled, waits, {}});
    }
  }
  require(rows.size() == batch.tokens.size(), "the batch has tokens of no chunk");
  attach_masks(batch, rows);
  attach_pictures(batch, rows);
  return rows;
}

Slot& Slots::at(int index) {
  require(
      index >= 0 && size_t(index) < slots_.size() && slots_[index].tables.size() == groups_.size(),
      "no such slot");
  return slots_[index];
}

void Slots::check_tokens(const Ids& tokens) const {
  for (int32_t token : tokens)
    require(token >= 0 && token < vocabulary_, "a token id is outside the vocabulary");
}

void Slots::edit_tables(const Ids& edits) {
  require(edits.size() % 4 == 0, "edits come in fours");
  for (size_t i = 0; i < edits.size(); i += 4) {
    const size_t group = edits[i + 1], index = edits[i + 2];
    require(group < groups_.size() && index < kMaxPosition, "no such place in a table");
    require(edits[i + 3] >= -1 && edits[i + 3] < groups_[group].blocks, "no such block");
    Ids& table = at(edits[i]).tables[group];
    table.resize(std::max(table.size(), index + 1), -1);
    table[index] = edits[i + 3];
  }
}

// Returns whether the chunk starts from a state that is `written`, and adds those that it writes.
bool Slots::check_blocks(Slot& slot, int start, int end, Written& written) const {
  bool waits = false;
  for (size_t g = 0; g < groups_.size(); ++g) {
    const Ids& table = slot.tables[g];
    const auto has = [&](size_t index) { return index < table.size() && table[index] >= 0; };
    if (!groups_[g].recurrent) {
      for (int i = std::max(start + 1 - groups_[g].window, 0) / kBlock; i * kBlock < end; ++i)
        require(has(i), "too few blocks");
      continue;
    }
    require(has(end - 1) && (!start || has(start - 1)), "a chunk has no recurrent state");
    waits |= start && written.count({g, table[start - 1]});
    for (int i = start; i < end; ++i)
      if (has(i)) written.insert({g, table[i]});
  }
  return waits;
}

void Slots::attach_masks(const Batch& batch, std::vector<Row>& rows) const {
  auto row = rows.begin();
  for (const auto& entry : batch.masks) {
    row = std::find_if(row, rows.end(), [&](const Row& r) { return r.output == entry.first; });
    require(row != rows.end() && row->sampled, "masks belong to sampled rows, in order");
    require(8 * entry.second.size() >= size_t(vocabulary_), "a mask is too short");
    row->mask = entry.second;
  }
}

void Slots::attach_pictures(const Batch& batch, std::vector<Row>& rows) const {
  const auto within = [&](int first, size_t count) {
    require(first >= 0 && count > 0 && first + count <= rows.size(), "the step has no such rows");
    return rows.begin() + first;
  };
  for (const auto& [first, coordinates] : batch.coordinates) {
    auto row = within(first, coordinates.size());
    for (const Coordinates& own : coordinates) row++->coordinates = own;
  }
  for (const FeatureRows& tile : batch.features) {
    const auto top = within(tile.first, tile.count);
    require(top->index + tile.count <= top->length, "a tile's rows lie in one chunk");
    check_tokens({tile.stand_in});
    const int ahead = tile.last_seen - top[tile.count - 1].position;
    require(ahead <= 0 || top->index + tile.count == top->length,
            "a row sees no further than those after it");
    for (size_t g = 0; g < groups_.size(); ++g) {
      const Ids& table = top->slot->tables[g];
      for (int i = top->position / kBlock; !groups_[g].recurrent && i <= tile.last_seen / kBlock;
           ++i)
        require(size_t(i) < table.size() && table[i] >= 0, "too few blocks");
    }
    for (int r = 0; r < tile.count; ++r) {
      top[r].tile = &tile;
      top[r].features = tile.values.data() + size_t(r) * tile.width;
    }
  }
}

}  // namespace chairlift
