// What all of this process's replicas have cost.
#pragma once

#include "lockstep/stats.hpp"

namespace lockstep::replica {

/// Adds a round's bytes and seconds to `stats`, and to the process's totals.
void count_round(Stats& stats, const Stats& round);
Stats totals();

}  // namespace lockstep::replica
