// What synchronising has cost, as text: the line at the end of a job, and the table of Stats.
#pragma once

#include <string>

namespace lockstep {

/// Call when this process joins a job. Tells `lockstep run`, or the swap, that Lockstep is in use.
void note_use(int rank);
/// Empty, except once in the process that is rank 0 of a job under `lockstep run` or the swap.
std::string take_summary();

}  // namespace lockstep
