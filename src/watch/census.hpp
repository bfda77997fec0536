// Counts the threads of this process that might make a call. The process is blocked only when all
// of them wait: its main thread, every thread that has communicated, and every busy helper.
#pragma once

#include <memory>

namespace lockstep::watch::census {

/// Counts the calling thread from now until it ends, unless it is a helper.
void note_call();

/// Marks the calling thread as one of Lockstep's own.
void become_helper();
bool in_helper();

/// Counts one helper for as long as the result lives.
std::shared_ptr<void> busy_helper();

int count();

}  // namespace lockstep::watch::census
