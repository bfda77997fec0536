// c10d's handle on a call.
#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "comm/channel.hpp"

namespace lockstep::comm {

class Work final : public c10d::Work {
 public:
  /// Of a call that goes on in the background.
  struct Handle {
    std::shared_ptr<Job> job;
    std::function<bool(Timeout limit)> wait;
    std::function<void()> attend{};  // called when the user polls, or asks for a future
    std::function<int()> source{};
  };

  /// Opens the profiler's event `title`, which `complete` closes.
  Work(int rank, c10d::OpType type, const char* title, at::ArrayRef<at::Tensor> inputs,
       std::vector<at::Tensor> outputs);

  /// Call before the work can complete.
  void set_handle(Handle handle) { handle_ = std::move(handle); }
  void complete(const std::exception_ptr& error);

  bool wait(std::chrono::milliseconds timeout) override;
  bool isCompleted() override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  /// The program is about to get this error, if it is one.
  void note(const std::exception_ptr& error) const;

  std::vector<at::Tensor> outputs_;
  Handle handle_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::shared_ptr<void> watched_;  // the future
  bool fulfilled_ = false;
};

}  // namespace lockstep::comm
