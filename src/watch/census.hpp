// Counts the threads of this process that might make a call: its main thread, every thread that has
// communicated, and every busy helper. The process is blocked only when none of them can go on.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace lockstep::watch::census {

inline constexpr const char* kGlooThread = "gloo_tcp_loop";

/// Counts the calling thread from now until it ends, unless it is a helper.
void note_call();

/// Marks the calling thread as one of Lockstep's own.
void become_helper();
bool in_helper();

/// A helper's task, which is counted from now until it has ended.
std::function<void()> counted(std::function<void()> task);
/// The process is not blocked for as long as the result lives.
std::shared_ptr<void> keep_busy();

/// While the result lives, a thread that sleeps on this memory waits for a helper's call.
std::shared_ptr<void> note_future(const void* memory, size_t bytes);

size_t count();

// These ask the kernel about the threads that are not among the `waiting`.
/// Whether those that are counted all sleep on the futures of calls.
bool the_rest_await_futures(size_t waiting);
/// Whether all of them, counted or not, sleep with nothing else left to wake them.
bool the_rest_sleep(size_t waiting);

}  // namespace lockstep::watch::census
