#include "replica/comm_hook.hpp"

#include <torch/csrc/distributed/c10d/comm.hpp>

#include "replica/buckets.hpp"

namespace lockstep::replica {
namespace {

at::Tensor run_to_end(c10d::CommHookInterface& hook, Meeting& meeting, c10d::GradBucket bucket) {
  const c10::intrusive_ptr<c10::ivalue::Future> future = hook.runHook(bucket);
  const auto doorbell = std::make_shared<shm::Doorbell>();
  future->addCallback([doorbell](c10::ivalue::Future& /*done*/) { doorbell->ring(); });
  const watch::Signature signature{
      .operation = "communication hook",
      .title = "the communication hook of " + meeting.signature().title};
  meeting.group().rounds().await_helpers(signature, *doorbell, [&] { return future->completed(); });
  meeting.circle().job->watch().check();  // the cause, where a callback would garble it
  future->wait();                         // it is complete, but may have a stream to wait for
  return hook.parseHookResult(future->value());
}

}  // namespace

void run_comm_hook(c10d::CommHookInterface& hook, Meeting& meeting, const Parameters& parameters,
                   const std::vector<Claim>& claims, const std::vector<size_t>& caps) {
  std::vector<size_t> indices;
  for (size_t index = 0; index < claims.size(); ++index) {
    const Claim& claim = claims[index];
    if (claim.wanted() || (claim.has(Claim::trainable) && !claim.only_sparse())) {
      indices.push_back(index);
    }
  }
  const std::vector<std::vector<size_t>> buckets = cut_buckets(parameters, claims, indices, caps);
  for (size_t number = 0; number < buckets.size(); ++number) {
    const Parameter& first = parameters[buckets[number][0]];
    const Claim& first_claim = claims[buckets[number][0]];
    if (first_claim.only_sparse()) {
      first.tensor().mutable_grad() =
          run_to_end(hook, meeting,
                     c10d::GradBucket(number, buckets.size(), sparse_gradient(first, first_claim),
                                      {}, {}, {}, {first.tensor()}, std::nullopt));
      continue;
    }
    std::vector<size_t> offsets;
    std::vector<size_t> lengths;
    std::vector<c10::IntArrayRef> shapes;
    std::vector<at::Tensor> tensors;
    size_t total = 0;
    for (const size_t index : buckets[number]) {
      const at::Tensor& tensor = tensors.emplace_back(parameters[index].tensor());
      offsets.push_back(total);
      total += lengths.emplace_back(tensor.numel());
      shapes.push_back(tensor.sizes());
    }
    const auto each_wanted = [&](const at::Tensor& flat, const auto& visit) {
      for (size_t i = 0; i < tensors.size(); ++i) {
        if (const size_t index = buckets[number][i]; claims[index].wanted()) {
          visit(
              DenseGradient(parameters[index], claims[index], claims[index].layout()),
              flat.narrow(0, static_cast<int64_t>(offsets[i]), tensors[i].numel()).view(shapes[i]));
        }
      }
    };
    const at::Tensor flat =
        at::zeros({static_cast<int64_t>(total)},
                  first.tensor().options().dtype(first_claim.dtype(first.tensor())));
    each_wanted(flat, [](const DenseGradient& gradient, const at::Tensor& view) {
      view.copy_(gradient.tensor());
    });
    const at::Tensor result = run_to_end(hook, meeting,
                                         c10d::GradBucket(number, buckets.size(), flat, offsets,
                                                          lengths, shapes, tensors, std::nullopt));
    TORCH_CHECK_VALUE(result.numel() == flat.numel(), "the communication hook returned ",
                      result.numel(), " elements for a bucket of ", flat.numel());
    each_wanted(result.reshape(-1), [](const DenseGradient& gradient, const at::Tensor& view) {
      const comm::Unrecorded unrecorded;
      gradient.tensor().copy_(view);
      gradient.commit();
    });
  }
}

}  // namespace lockstep::replica
