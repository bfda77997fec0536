// Sets a checked call going: on a channel, an engine or the messenger, now or in the background.
#pragma once

#include "comm/arguments.hpp"
#include "comm/group.hpp"
#include "comm/work.hpp"

namespace lockstep::comm {

/// What a call's Work is made of, if it gets one.
struct Label {
  Label(c10d::OpType type, const char* title, at::ArrayRef<at::Tensor> inputs,
        at::ArrayRef<at::Tensor> outputs)
      : type(type), title(title), inputs(inputs), outputs(outputs) {}

  c10d::OpType type;
  const char* title;
  at::ArrayRef<at::Tensor> inputs;
  at::ArrayRef<at::Tensor> outputs;
};

class Dispatcher {
 public:
  /// Without `always_work`, a blocking call gives no Work.
  Dispatcher(Group& group, bool always_work) : group_(group), always_work_(always_work) {}

  Timeout timeout(const auto& options) const {
    return options.timeout == c10d::kUnsetTimeout ? group_.timeout() : options.timeout;
  }

  /// `forward` makes the same call on an engine, after `check` has compared what its signature
  /// does not.
  template <typename Function, typename Forward, typename Check = std::nullptr_t>
  WorkPtr launch(Arguments& call, const auto& options, const Label& label, Function body,
                 const Forward& forward, const Check& check = nullptr) const {
    if (DeviceEngine* engine = engine_for(call, label)) [[unlikely]] {
      auto in_background = options;
      in_background.asyncOp = true;  // or NCCL gives no Work to watch
      return engine->run(
          call.signature, timeout(options),
          [&](c10d::Backend& backend) { return forward(backend, in_background); }, !options.asyncOp,
          check);
    }
    return launch(call, options, label, std::move(body));
  }

  template <typename Function>
  WorkPtr launch(Arguments& call, const auto& options, const Label& label, Function body) const {
    if (options.asyncOp) {
      return submit(call, timeout(options), label, std::move(body));
    }
    const c10::intrusive_ptr<Work> done = always_work_ ? work(label) : nullptr;
    group_.calls()->run(call.signature, timeout(options), body);
    if (done) {
      done->complete(nullptr);
    }
    return done;
  }

  /// A send or a receive.
  WorkPtr post(Arguments& call, const Label& label, int peer, int tag) const;

 private:
  DeviceEngine* engine_for(Arguments& call, const Label& label) const;
  c10::intrusive_ptr<Work> work(const Label& label) const;
  WorkPtr submit(Arguments& call, Timeout timeout, const Label& label, Body body) const;

  Group& group_;
  bool always_work_;
};

}  // namespace lockstep::comm
