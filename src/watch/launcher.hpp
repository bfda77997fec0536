// What a process tells an ancestor that has launched it, through that one's anonymous files.
#pragma once

#include <string_view>

#include "watch/status.hpp"

namespace lockstep::watch::launcher {

/// Says that Lockstep is in use. Returns whether anyone has asked.
bool note_use();

/// Leaves the error for `lockstep run`, which cannot see into a rank that is an executable.
void note_error(const Failure& failure);
/// Whether `lockstep run` will print this report if this process fails now.
bool will_print(std::string_view report);

bool wants_trace();
/// Appends in one piece, since all ranks share the file.
void add_to_trace(std::string_view lines);

}  // namespace lockstep::watch::launcher
