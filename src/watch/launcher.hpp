// What a process tells an ancestor that has launched it, through that one's anonymous files.
#pragma once

#include <string>
#include <string_view>

#include "watch/status.hpp"

namespace lockstep::watch::launcher {

/// Says that Lockstep is in use. Returns whether anyone has asked.
bool note_use();

/// Leaves the error for `lockstep run`, in case the program fails with it and does not say so.
void note_error(const Failure& failure);
/// The program has started anew, and so has got over it.
void forget_error();
/// Whether `lockstep run` will print this report if this process fails now.
bool will_print(std::string_view report);

/// The path of the file that all ranks append their events to. Empty if there is none.
std::string trace_file();

}  // namespace lockstep::watch::launcher
