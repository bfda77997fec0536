// What all of this process's replicas have cost, for the line at the end of a job.
#pragma once

#include <string>

#include "lockstep/stats.hpp"

namespace lockstep::replica {

/// Adds a round's bytes and seconds to `stats`, and to the process's totals.
void count_round(Stats& stats, const Stats& round);

/// Call when this process joins a job. Tells `lockstep run`, or the swap, that Lockstep is in use.
void note_use(int rank);
/// Empty, except once in the process that is rank 0 of a job under `lockstep run` or the swap.
std::string take_summary();

}  // namespace lockstep::replica
