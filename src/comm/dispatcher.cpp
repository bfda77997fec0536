#include "comm/dispatcher.hpp"

#include "comm/tensors.hpp"
#include "watch/language.hpp"
#include "watch/text.hpp"

namespace lockstep::comm {
namespace {

std::string describe(const shm::Label& label) {
  return watch::concat(dtype_name(static_cast<at::ScalarType>(label.dtype)).text, '[', label.count,
                       ']');
}

/// NCCL takes a tensor's memory as it lies, and does not always check that. It copies lists.
void check_layouts(Signature& signature, const Label& label) {
  const bool in_place = label.inputs.data() == label.outputs.data();
  const auto check = [&](at::ArrayRef<at::Tensor> tensors) {
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK_VALUE(
          (tensor.is_contiguous() || (in_place && tensor.is_non_overlapping_and_dense())) &&
              !tensor.is_conj() && !tensor.is_neg(),
          signature.operation.text, " on ", tensor.device(),
          " needs contiguous tensors, and got strides ", tensor.strides(),
          ". Pass a contiguous copy.");
      if (!tensor.is_contiguous()) {
        signature.detail = watch::Hash(signature.detail, tensor.strides()).value();
      }
    }
  };
  if (label.type != c10d::OpType::REDUCE_SCATTER) {
    check(label.inputs);
  }
  if (label.type != c10d::OpType::ALLGATHER) {
    check(label.outputs);
  }
}

}  // namespace

DeviceEngine* Dispatcher::engine_for(Arguments& call, const Label& label) const {
  const c10::Device device = call.device.value_or(c10::kCPU);
  DeviceEngine* engine = group_.engine_for(device);
  if (engine != nullptr) {
    TORCH_CHECK_VALUE(engine->device() == device, call.signature.operation.text,
                      " got a tensor on ", device, ", but this rank's device in the group is ",
                      engine->device(), ". Move the tensor there.");
    check_layouts(call.signature, label);
  }
  return engine;
}

c10::intrusive_ptr<Work> Dispatcher::work(const Label& label) const {
  return c10::make_intrusive<Work>(group_.circle().me, label.type, label.title, label.inputs,
                                   label.outputs.vec());
}

WorkPtr Dispatcher::submit(Arguments& call, Timeout timeout, const Label& label, Body body) const {
  const std::shared_ptr<Channel>& channel = group_.calls();
  const c10::intrusive_ptr<Work> work = this->work(label);
  const auto ticket = std::make_shared<Ticket>();
  ticket->signature = std::move(call.signature);
  ticket->timeout = timeout;
  ticket->body = [body = std::move(body), stream = current_stream(call.device.value_or(c10::kCPU))](
                     shm::Collectives& ranks, Wait& wait) {
    const c10::OptionalStreamGuard on_stream(stream);
    body(ranks, wait);
  };
  ticket->site = watch::language().call_site();
  work->set_handle({group_.circle().job,
                    [channel, ticket](Timeout limit) { return channel->wait(*ticket, limit); }});
  ticket->on_done = [work](const std::exception_ptr& error) { work->complete(error); };
  try {
    channel->submit(ticket);
  } catch (...) {
    ticket->on_done = nullptr;  // it and the work hold each other
    throw;
  }
  return work;
}

WorkPtr Dispatcher::post(Arguments& call, const Label& label, int peer, int tag) const {
  TORCH_CHECK_VALUE(peer != group_.circle().me, "a rank cannot send to, or receive from, itself");
  const c10::intrusive_ptr<Work> work = this->work(label);
  const at::Tensor tensor = work->result().front();
  const bool sending = label.type == c10d::OpType::SEND;
  const auto flat = std::make_shared<Flat>(tensor, sending ? Flat::Use::read : Flat::Use::write);
  const auto post = std::make_shared<Post>();
  post->sending = sending;
  post->peer = peer;
  post->tag = call.signature.tag = tag;
  call.signature.count = tensor.numel();
  post->label = {static_cast<int64_t>(tensor.scalar_type()), tensor.numel()};
  post->data = flat->bytes();
  post->memory = flat;
  post->signature = std::move(call.signature);
  post->timeout = group_.timeout();
  post->describe = describe;
  const std::shared_ptr<Messenger>& messenger = group_.messenger();
  work->set_handle({group_.circle().job,
                    [messenger, post](Timeout limit) { return messenger->wait(*post, limit); },
                    [messenger, post] { messenger->attend(post); },
                    [post] { return post->source; }});
  post->on_done = [work, flat, sending](const std::exception_ptr& error) {
    if (!error && !sending) {
      flat->write_back();
    }
    work->complete(error);
  };
  try {
    messenger->start(post);
  } catch (...) {
    post->on_done = nullptr;
    throw;
  }
  return work;
}

}  // namespace lockstep::comm
