#include "comm/work.hpp"

#include <ATen/record_function.h>

#include "watch/language.hpp"
#include "watch/text.hpp"

namespace lockstep::comm {
namespace {

void fulfil(c10::ivalue::Future& future, const std::exception_ptr& error,
            const std::vector<at::Tensor>& outputs) {
  error ? future.setError(error) : future.markCompleted(outputs);
}

}  // namespace

Work::Work(int rank, c10d::OpType type, const char* title, at::ArrayRef<at::Tensor> inputs,
           std::vector<at::Tensor> outputs)
    : c10d::Work(rank, type, title,
                 at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      outputs_(std::move(outputs)) {}

void Work::complete(const std::exception_ptr& error) {
  finish(error);
  const std::scoped_lock lock(mutex_);
  if (future_ && !std::exchange(fulfilled_, true)) {
    note(error);
    // Its callbacks may make further calls and wait for them, so they get a thread of their own.
    handle_.job->helpers().run(
        [future = future_, error, outputs = outputs_] { fulfil(*future, error, outputs); });
  }
}

void Work::note(const std::exception_ptr& error) const {
  if (error) {
    handle_.job->watch().note_heard();
  }
}

bool Work::wait(std::chrono::milliseconds timeout) {
  if (!c10d::Work::isCompleted() &&
      !handle_.wait(timeout == kNoTimeout ? watch::kForever : timeout)) {
    // Nothing has failed, so the launcher need not hear of it.
    watch::language().raise(
        {watch::Fault::timeout,
         watch::concat("wait() reached its timeout of ", timeout.count(),
                       " ms. The call is still under way, and can be waited for again.")});
  }
  try {
    return c10d::Work::wait(kNoTimeout);
  } catch (...) {
    note(std::current_exception());
    throw;
  }
}

bool Work::isCompleted() {
  const bool completed = c10d::Work::isCompleted();
  if (!completed && handle_.attend) {
    handle_.attend();
  }
  return completed;
}

int Work::sourceRank() const {
  return handle_.source ? handle_.source() : c10d::Work::sourceRank();
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  isCompleted();
  const std::scoped_lock lock(mutex_);
  if (!future_) {
    std::vector<c10::Device> devices;  // on which it orders the streams of its callbacks
    if (!outputs_.empty() && !outputs_[0].is_cpu()) {
      devices.push_back(outputs_[0].device());
    }
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    fulfilled_ = completed_;
    if (completed_) {
      note(exception_);
      fulfil(*future_, exception_, outputs_);
    } else {
      watched_ = watch::census::note_future(future_.get(), sizeof(c10::ivalue::Future));
    }
  }
  return future_;
}

}  // namespace lockstep::comm
