#include "comm/backend.hpp"

#include "comm/dispatcher.hpp"
#include "comm/operations.hpp"

namespace lockstep::comm {
namespace {

using at::Tensor;
using c10d::OpType;
using shm::Collectives;
using Tensors = std::vector<Tensor>;
using Lists = std::vector<Tensors>;

Tensors joined(const Lists& lists) {
  Tensors all;
  for (const Tensors& list : lists) {
    all.insert(all.end(), list.begin(), list.end());
  }
  return all;
}

std::vector<int64_t> counts_of(const Tensors& tensors) {
  std::vector<int64_t> counts(tensors.size());
  std::ranges::transform(tensors, counts.begin(), &Tensor::numel);
  return counts;
}

/// The same call on a device engine.
auto by_engine(auto method, auto&... arguments) {
  return [method, &arguments...](c10d::Backend& engine, const auto& options) {
    return (engine.*method)(arguments..., options);
  };
}

enum class Kind : uint8_t { default_group, sub_group, bare };

// Several operations have two names in c10d. The older is overridden: the newer forwards to it.
class Backend final : public c10d::Backend {
 public:
  Backend(std::shared_ptr<Group> group, Kind kind)
      : c10d::Backend(group->circle().me, group->circle().size()),
        group_(std::move(group)),
        kind_(kind),
        dispatcher_(*group_, kind != Kind::bare),
        options_(c10::make_intrusive<Options>("lockstep", group_->timeout())) {
    init();
  }

  const std::string getBackendName() const override { return "lockstep"; }  // NOLINT
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override {
    group_->set_timeout(options_->timeout = timeout);
  }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return group_->calls()->calls(); }
  c10d::ErrorType getError() override {
    return job().watch().healthy() ? c10d::ErrorType::SUCCESS : c10d::ErrorType::COMM_ERROR;
  }

  void shutdown() override { end(true); }
  void abort() override { end(false); }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    Arguments call = arguments("barrier");
    return dispatcher_.launch(call, options, Label(OpType::BARRIER, "lockstep:barrier", {}, {}),
                              [](Collectives& ranks, Wait& wait) { ranks.barrier(wait); });
  }

  // Any wait that times out names every rank that has not come.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    group_->calls()->run({.operation = "monitored_barrier"}, dispatcher_.timeout(options),
                         [](Collectives& ranks, Wait& wait) { ranks.barrier(wait); });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    Arguments call = arguments("broadcast");
    const int root = call.rank("src", options.rootRank);
    root == rank_ ? call.inputs(call.only(tensors)) : call.outputs(call.only(tensors));
    call.sizes(tensors);
    return dispatcher_.launch(
        call, options, Label(OpType::BROADCAST, "lockstep:broadcast", tensors, tensors),
        [tensor = tensors[0], root](Collectives& ranks, Wait& wait) {
          ops::broadcast(ranks, wait, tensor, root);
        },
        by_engine(&c10d::Backend::broadcast, tensors));
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    Arguments call = arguments("all_reduce");
    if (call.only(tensors).is_sparse()) {
      return allreduce_sparse(tensors, options);
    }
    call.outputs(tensors);
    call.sizes(tensors);
    return dispatcher_.launch(
        call, options, Label(OpType::ALLREDUCE, "lockstep:all_reduce", tensors, tensors),
        [tensor = tensors[0], by = reducer(call, options, tensors[0])](
            Collectives& ranks, Wait& wait) { ops::all_reduce(ranks, wait, tensor, by); },
        by_engine(&c10d::Backend::allreduce, tensors));
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    Arguments call = arguments("sparse all_reduce");
    const Tensor& tensor = call.only(tensors);
    const bool average = options.reduceOp.op_ == c10d::ReduceOp::AVG;
    TORCH_CHECK_VALUE(options.reduceOp.op_ == c10d::ReduceOp::SUM || average,
                      "all_reduce of sparse tensors takes SUM or AVG");
    call.inputs(tensor._values());
    reducer(call, options, tensor);
    call.signature.sizes = tensor.sizes().vec();
    call.signature.detail = tensor.sparse_dim();
    return dispatcher_.launch(
        call, options,
        Label(OpType::_ALLREDUCE_SPARSE, "lockstep:sparse_all_reduce", tensors, tensors),
        [tensor, average](Collectives& ranks, Wait& wait) {
          const Unrecorded unrecorded;
          const Tensor sum = ops::sum_sparse(ranks, wait, tensor);
          if (average) {
            const bool whole = at::isIntegralType(sum.scalar_type(), true);
            sum._values().div_(ranks.size(),
                               whole ? std::optional<std::string_view>("trunc") : std::nullopt);
          }
          tensor.copy_(sum);
        });
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    Arguments call = arguments("all_reduce_coalesced");
    call.outputs(tensors);
    call.sizes(tensors);
    return dispatcher_.launch(
        call, options, Label(OpType::ALLREDUCE_COALESCED, "lockstep:all_reduce", tensors, tensors),
        [tensors, by = reducer(call, options, tensors[0])](Collectives& ranks, Wait& wait) {
          ops::all_reduce_coalesced(ranks, wait, tensors, by);
        },
        by_engine(&c10d::Backend::allreduce_coalesced, tensors));
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    Arguments call = arguments("reduce");
    const bool keep = call.rank("dst", options.rootRank) == rank_;
    keep ? call.outputs(call.only(tensors)) : call.inputs(call.only(tensors));
    call.sizes(tensors);
    return dispatcher_.launch(
        call, options, Label(OpType::REDUCE, "lockstep:reduce", tensors, tensors),
        [tensor = tensors[0], by = reducer(call, options, tensors[0]), keep](
            Collectives& ranks, Wait& wait) { ops::all_reduce(ranks, wait, tensor, by, keep); },
        by_engine(&c10d::Backend::reduce, tensors));
  }

  WorkPtr allgather(Lists& lists, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    Arguments call = arguments("all_gather");
    const Tensors& outputs = call.only(lists);
    call.inputs(call.only(inputs));
    call.outputs(outputs);
    call.one_per_rank(outputs);
    call.sized_like(outputs[rank_], inputs[0]);
    call.sizes(outputs);
    return dispatcher_.launch(
        call, options, Label(OpType::ALLGATHER, "lockstep:all_gather", inputs, outputs),
        [input = inputs[0], outputs](Collectives& ranks, Wait& wait) {
          ops::all_gather(ranks, wait, input, outputs);
        },
        by_engine(&c10d::Backend::allgather, lists, inputs));
  }

  WorkPtr allgather_coalesced(Lists& lists, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    Arguments call = arguments("all_gather_coalesced");
    Lists columns(inputs.size());
    for (const Tensors& list : lists) {
      TORCH_CHECK_VALUE(list.size() == inputs.size(),
                        "all_gather_coalesced needs output lists as long as the input list");
      for (size_t i = 0; i < list.size(); ++i) {
        call.sized_like(list[i], inputs[i]);
        columns[i].push_back(list[i]);
      }
    }
    call.inputs(inputs);
    call.outputs(joined(lists));
    call.sizes(inputs);
    call.one_per_rank(columns[0]);
    return dispatcher_.launch(
        call, options,
        Label(OpType::ALLGATHER_COALESCED, "lockstep:all_gather", inputs, joined(lists)),
        [inputs, columns](Collectives& ranks, Wait& wait) {
          for (size_t i = 0; i < inputs.size(); ++i) {
            ops::all_gather(ranks, wait, inputs[i], columns[i]);
          }
        });
  }

  WorkPtr _allgather_base(Tensor& output, Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    Arguments call = arguments("all_gather_into_tensor");
    call.wholes_and_parts(outputs, inputs, true);
    return dispatcher_.launch(
        call, options, Label(OpType::_ALLGATHER_BASE, "lockstep:all_gather", inputs, outputs),
        [inputs, outputs](Collectives& ranks, Wait& wait) {
          for (size_t i = 0; i < inputs.size(); ++i) {
            ops::all_gather_single(ranks, wait, inputs[i], outputs[i]);
          }
        },
        by_engine(&c10d::Backend::allgather_into_tensor_coalesced, outputs, inputs));
  }

  WorkPtr reduce_scatter(Tensors& outputs, Lists& lists,
                         const c10d::ReduceScatterOptions& options) override {
    Arguments call = arguments("reduce_scatter");
    const Tensors& inputs = call.only(lists);
    call.inputs(inputs);
    call.outputs(call.only(outputs));
    call.one_per_rank(inputs);
    call.sized_like(outputs[0], inputs[rank_]);
    call.sizes(inputs);
    return dispatcher_.launch(
        call, options, Label(OpType::REDUCE_SCATTER, "lockstep:reduce_scatter", inputs, outputs),
        [inputs, output = outputs[0], by = reducer(call, options, inputs[0])](Collectives& ranks,
                                                                              Wait& wait) {
          ops::reduce_scatter(ranks, wait, inputs, output, by);
        },
        by_engine(&c10d::Backend::reduce_scatter, outputs, lists));
  }

  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    Arguments call = arguments("reduce_scatter_tensor");
    call.wholes_and_parts(inputs, outputs, false);
    std::vector<Reducer> by;
    for (const Tensor& input : inputs) {
      by.push_back(reducer(call, options, input));
    }
    return dispatcher_.launch(
        call, options,
        Label(OpType::_REDUCE_SCATTER_BASE, "lockstep:reduce_scatter", inputs, outputs),
        [inputs, outputs, by](Collectives& ranks, Wait& wait) {
          for (size_t i = 0; i < inputs.size(); ++i) {
            ops::reduce_scatter_single(ranks, wait, inputs[i], outputs[i], by[i]);
          }
        },
        by_engine(&c10d::Backend::reduce_scatter_tensor_coalesced, outputs, inputs));
  }

  WorkPtr gather(Lists& lists, Tensors& inputs, const c10d::GatherOptions& options) override {
    Arguments call = arguments("gather");
    const int root = call.rank("dst", options.rootRank);
    const Tensors outputs = root == rank_ ? call.roots_list(lists, call.only(inputs)) : Tensors();
    call.inputs(call.only(inputs));
    call.outputs(outputs);
    call.sizes(inputs);
    return dispatcher_.launch(
        call, options, Label(OpType::GATHER, "lockstep:gather", inputs, outputs),
        [input = inputs[0], outputs, root](Collectives& ranks, Wait& wait) {
          ops::gather(ranks, wait, input, outputs, root);
        },
        by_engine(&c10d::Backend::gather, lists, inputs));
  }

  WorkPtr scatter(Tensors& outputs, Lists& lists, const c10d::ScatterOptions& options) override {
    Arguments call = arguments("scatter");
    const int root = call.rank("src", options.rootRank);
    const Tensors inputs = root == rank_ ? call.roots_list(lists, call.only(outputs)) : Tensors();
    call.inputs(inputs);
    call.outputs(call.only(outputs));
    call.sizes(outputs);
    return dispatcher_.launch(
        call, options, Label(OpType::SCATTER, "lockstep:scatter", inputs, outputs),
        [inputs, output = outputs[0], root](Collectives& ranks, Wait& wait) {
          ops::scatter(ranks, wait, inputs, output, root);
        },
        by_engine(&c10d::Backend::scatter, outputs, lists));
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    Arguments call = arguments("all_to_all");
    call.inputs(inputs);
    call.outputs(outputs);
    call.one_per_rank(inputs);
    call.one_per_rank(outputs);
    return dispatcher_.launch(
        call, options, Label(OpType::ALLTOALL, "lockstep:all_to_all", inputs, outputs),
        [&circle = group_->circle(), inputs, outputs](Collectives& ranks, Wait& wait) {
          ops::all_to_all(ranks, wait, circle, inputs, outputs);
        },
        by_engine(&c10d::Backend::alltoall, outputs, inputs),
        [&](Collectives& ranks, Wait& wait) {
          ops::compare_splits(ranks, wait, group_->circle(), counts_of(inputs), counts_of(outputs));
        });
  }

  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override {
    Arguments call = arguments("all_to_all_single");
    call.inputs(input);
    call.outputs(output);
    const std::vector<int64_t> sent = call.counts(input, input_splits);
    const std::vector<int64_t> received = call.counts(output, output_splits);
    return dispatcher_.launch(
        call, options, Label(OpType::ALLTOALL_BASE, "lockstep:all_to_all", input, output),
        [&circle = group_->circle(), input, output, sent, received](Collectives& ranks,
                                                                    Wait& wait) {
          ops::all_to_all_single(ranks, wait, circle, input, sent, output, received);
        },
        by_engine(&c10d::Backend::alltoall_base, output, input, output_splits, input_splits),
        [&](Collectives& ranks, Wait& wait) {
          ops::compare_splits(ranks, wait, group_->circle(), sent, received);
        });
  }

  WorkPtr send(Tensors& tensors, int destination, int tag) override {
    Arguments call = arguments("send");
    call.inputs(call.only(tensors));
    return dispatcher_.post(call, {OpType::SEND, "lockstep:send", tensors, tensors},
                            call.rank("dst", destination), tag);
  }

  WorkPtr recv(Tensors& tensors, int source, int tag) override {
    Arguments call = arguments("recv");
    call.outputs(call.only(tensors));
    return dispatcher_.post(call, {OpType::RECV, "lockstep:recv", tensors, tensors},
                            call.rank("src", source), tag);
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    Arguments call = arguments("recv");
    call.outputs(call.only(tensors));
    call.signature.role = "src";
    return dispatcher_.post(call,
                            {OpType::RECVANYSOURCE, "lockstep:recvAnySource", tensors, tensors},
                            Post::kAnySource, tag);
  }

 private:
  Job& job() const { return *group_->circle().job; }
  Arguments arguments(watch::Word operation) const { return {operation, group_->circle()}; }

  Reducer reducer(Arguments& call, const auto& options, const Tensor& tensor) const {
    const Reducer reducer(options.reduceOp.op_, tensor.scalar_type(), size_);
    call.signature.reduce_op = reducer.name();
    return reducer;
  }

  void end(bool drain) {
    if (kind_ == Kind::default_group) {
      job().leave(drain);
    } else {
      job().watch().check_process();
      if (drain) {
        group_->drain();
      }
      group_->close();
    }
  }

  std::shared_ptr<Group> group_;
  Kind kind_;
  Dispatcher dispatcher_;
  c10::intrusive_ptr<Options> options_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(std::shared_ptr<Group> group, bool default_group) {
  return c10::make_intrusive<Backend>(std::move(group),
                                      default_group ? Kind::default_group : Kind::sub_group);
}

c10::intrusive_ptr<c10d::Backend> make_bare_backend(std::shared_ptr<Group> group) {
  return c10::make_intrusive<Backend>(std::move(group), Kind::bare);
}

}  // namespace lockstep::comm
