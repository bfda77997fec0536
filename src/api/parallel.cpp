#include "lockstep/parallel.hpp"

#include "api/access.hpp"
#include "api/native_model.hpp"

namespace lockstep {
namespace {

using replica::Replica;
using watch::CallSite;

class FunctionHook final : public c10d::CommHookInterface {
 public:
  FunctionHook(Group group, CommHook hook) : group_(std::move(group)), hook_(std::move(hook)) {}

  c10::intrusive_ptr<c10::ivalue::Future> runHook(c10d::GradBucket& bucket) override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::TensorType::get());
    future->markCompleted(hook_(group_, bucket));
    return future;
  }
  at::Tensor parseHookResult(const c10::IValue& result) override { return result.toTensor(); }

 private:
  Group group_;
  CommHook hook_;
};

}  // namespace

CommHook compress_hook(at::ScalarType dtype) {
  return [dtype](const Group& group, c10d::GradBucket& bucket) {
    const at::Tensor& gradients = bucket.getBuffer();
    const bool narrows = gradients.is_floating_point() && !gradients.is_sparse();
    at::Tensor mean = narrows ? gradients.to(dtype) : gradients;
    group.all_reduce(mean, ReduceOp::AVG, CallSite::current());
    return mean;
  };
}

DistributedDataParallel::DistributedDataParallel(const ModuleRef& module,
                                                 const ParallelOptions& options, Site site)
    : group_(options.group ? *options.group : world()) {
  const CallSite here(site);
  const std::shared_ptr<comm::Group>& group = Access::inner(group_);
  auto model = std::make_unique<NativeModel>(module, group, options.ignored);
  replica::Options chosen{.name = model->name(),
                          .sync_buffers = options.broadcast_buffers,
                          .sees_forward = false,
                          .site = site};
  if (options.bucket_bytes) {
    chosen.bucket_bytes = {*options.bucket_bytes};
  }
  replica_ = Replica::create(std::move(model), std::move(chosen), {group->next_model()});
  if (options.init_sync) {
    replica_->align(options.broadcast_buffers);
  }
}

DistributedDataParallel::NoSync::NoSync(std::shared_ptr<Replica> replica)
    : replica_(std::move(replica)), was_syncing_(replica_->syncing()) {
  replica_->set_syncing(false);
}

DistributedDataParallel::NoSync::~NoSync() { replica_->set_syncing(was_syncing_); }

void DistributedDataParallel::step(torch::optim::Optimizer& optimizer, Site site) const {
  const CallSite here(site);
  optimizer.step();
  replica::Addresses stepped;
  std::vector<double> rates;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      stepped.insert(parameter.unsafeGetTensorImpl());
    }
    try {
      rates.push_back(group.options().get_lr());
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it need not have one
    }
  }
  Replica::after_step_of_all(stepped, rates);
}

void DistributedDataParallel::refresh() const { replica_->refresh(); }

at::Tensor DistributedDataParallel::track(at::Tensor output) const {
  if (replica::needs_a_view_to_be_tapped(output)) {
    output = output.view_as(output);
  }
  replica_->watch_output(output);
  return output;
}

void DistributedDataParallel::verify(bool buffers, Site site) const {
  const CallSite here(site);
  replica_->verify(buffers);
}

Stats DistributedDataParallel::stats() const { return replica_->stats(); }

void DistributedDataParallel::register_comm_hook(CommHook hook) const {
  TORCH_CHECK_VALUE(hook, "register_comm_hook got an empty function");
  replica_->set_comm_hook(std::make_shared<FunctionHook>(group_, std::move(hook)));
}

}  // namespace lockstep
