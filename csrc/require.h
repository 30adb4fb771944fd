#pragma once

#include <stdexcept>

namespace chairlift {

// Everything that Python passes is checked on the way in, so that the kernels need check nothing.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace chairlift
