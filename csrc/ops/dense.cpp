// Table lookups and elementwise ops, which take each row by itself.
#include "../require.h"
#include "product.h"

namespace chairlift {
namespace {

void check_table(const Workspace& space, size_t rows, Index index) {
  require(rows >= size_t(index == Index::kToken ? space.vocabulary : 1),
          "a table has a row for each token");
}

// Positions past a table's end take its last row.
int row_in_table(const Row& row, Index index, int rows) {
  if (index == Index::kToken) return row.token();
  return std::min(index == Index::kPart ? row.in_second_part() : row.position, rows - 1);
}

}  // namespace

Op embed(Workspace& space, Weights table, int column, float scale, int out, Index index) {
  const Buffer& buffer = space.buffer(out);
  const bool coded = table && table->format == Format::kCoded;
  check_matrix(space, table, coded ? table->inputs : buffer.width);
  check_table(space, table->outputs, index);
  require(column >= 0 && column <= table->inputs - buffer.width, "the table has no such columns");
  return [=, &space, &buffer] {
    space.each_row(space.rows.size(), [&](int r, int) {
      const int token = row_in_table(space.rows[r], index, table->outputs);
      const int end = column + buffer.width;
      const char* panel = table->panel(token);
      float *row = buffer.row(r), run[kRun];
      if (!coded) space.kernels.unpack(table->format, panel, token % kPanel, table->inputs, row);
      for (int first = column / kRun * kRun; coded && first < end; first += kRun) {
        space.kernels.decode(table->coding, panel + coded_bytes(table->coding, first),
                             token % kPanel,
                             std::min(kRun, round_up(table->inputs, kStrip) - first), run);
        for (int i = std::max(first, column); i < std::min(first + kRun, end); ++i)
          row[i - column] = run[i - first];
      }
      const float* gains = table->gains();
      for (int i = 0; i < buffer.width; ++i) row[i] *= gains ? scale * gains[i] : scale;
    });
  };
}

Op lookup(Workspace& space, StoredTable table, bool leads, float scale, int out, Index index) {
  const Buffer& buffer = space.buffer(out);
  check_table(space, table.rows, index);
  return [=, &space, &buffer] {
    const auto stored = [&](int r) {
      return table.data + row_in_table(space.rows[r], index, table.rows) * table.row_bytes;
    };
    space.each_row(leads ? space.rows.size() : 0,
                   [&](int r, int) { read_ahead(stored(r), table.row_bytes); });
    space.each_row(space.rows.size(), [&](int r, int) {
      space.kernels.widen(table.source, stored(r), buffer.width, scale, buffer.row(r));
    });
  };
}

Op elementwise(Workspace& space, Input input, Activation activation, std::optional<Input> factor,
               Output output) {
  const Reader in(space, input);
  const Writer out(space, output);
  const auto times = factor ? std::make_shared<Reader>(space, *factor) : nullptr;
  const int width = in.width;
  require(out.buffer.width == width && (!times || times->width == width || times->width == 1),
          "an elementwise op needs buffers of equal width");
  require(activation != Activation::kClamped, "that activation needs a gated product");
  return [=, &space] {
    space.each_row(space.rows.size(), [&](int r, int thread) {
      const float* y = times ? times->row(r, thread, 1) : nullptr;
      if (times && times->width < width) std::fill_n(space.scratch(thread, 1), width, float(*y));
      out.write(r, in.row(r, thread), activation, y);
    });
  };
}

}  // namespace chairlift
