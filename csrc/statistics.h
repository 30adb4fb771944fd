// What fitting a matrix needs to know of its weights and inputs. Every processor gets the same
// bits.
#pragma once

#include <vector>

#include "matrix.h"

namespace chairlift {

// The sum of each column's squares.
std::vector<double> column_squares(Device&, Source, const char* rows, size_t count, int width);

// How much of each weight's rounding error goes to each later weight of its row.
//
// For every run of kFeedback inputs, H is the sum of their outer products, once they are balanced
// and rotated. With H = U D U', where U is upper triangular with ones on its diagonal, input k
// takes U[j][k] of the error at input j.
class Feedback {
 public:
  // From `count` rows that the matrix was given. `damping` is added to the diagonal of H, as a
  // share of its mean, so that the weights do not come to depend on these rows alone.
  Feedback(const Matrix&, const float* rows, int count, float damping);

  const float* coefficients() const { return coefficients_.data(); }

  const int inputs;

 private:
  std::vector<float> coefficients_;  // a row of kFeedback for each input k, by j within its run
};

}  // namespace chairlift
