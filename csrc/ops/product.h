// A matrix product: its rows prepared for the kernels, and its work cut into tasks.
#pragma once

#include "operands.h"

namespace chairlift {

// Prepared rows that meet the same run of a matrix's outputs: all of them, or one expert's.
struct Group {
  int first_output, first_row, rows;
};

struct Product {
  const Matrix& matrix;
  int outputs;  // of each group
  const float* bias;
  Activation gate;
  float scale;
  const float* base;
  float* out;
  size_t out_stride;
  const AdaptedRow* adapted = nullptr;  // for each row
};

void check_matrix(const Workspace& space, const Weights& matrix, int inputs, int parts = 1);

inline Prepared from_row(Prepared rows, int row) {
  rows.first += row * rows.row_stride;
  return rows;
}

// Makes room in the workspace for the rows that `multiply` is going to read.
Prepared reserve_prepared(Workspace& space, const Matrix& matrix, int rows);
void prepare_rows(const Reader& in, const Matrix& matrix, int first, int rows);
void multiply(Workspace& space, const Product& product, const std::vector<Group>& groups);

}  // namespace chairlift
