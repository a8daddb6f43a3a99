// Division of numbers below 2^31 by a constant of the call, as a product and a shift.
#pragma once

#include <bit>

#include "common/arch.cuh"

namespace fmla {

struct Divisor {
  int value;
  uint32_t shift, multiplier;

  explicit Divisor(int divisor)
      : value(divisor),
        shift(std::bit_width(static_cast<uint32_t>(divisor - 1))),
        multiplier((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1) {}

  FMLA_DEVICE int quotient(uint32_t n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

}  // namespace fmla
