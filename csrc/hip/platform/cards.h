// Turns the properties that a vendor's runtime reports for a card into the Limits that plans use.
// Plain C++, so that any build can plan for any card.
#pragma once

#include <string>
#include <string_view>

#include "hip/platform/runtime.h"

namespace hipgrad::hip {

struct Card {
  // AMD's name, which may end in features, as "gfx942:sramecc+:xnack-" does. For NVIDIA, the
  // compute capability that the running code was compiled for, which may be older than the card's.
  // It ends in "+PTX" if the driver compiled that code for a later generation.
  std::string architecture;
  int multiprocessors;
  int shared_bytes;  // the most shared memory that one block may have
  int cluster_blocks = 1, chiplets = 1;
};

Limits limits_of(const Card& card);

// Describes `card` for a library that was built for the architectures in `built`. It follows AMD's
// rules for which code runs on which card, and leaves the limits empty if no code does.
Device device_by_name(const Card& card, std::string_view built);

}  // namespace hipgrad::hip
