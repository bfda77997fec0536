#include "replica/autograd.hpp"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <mutex>
#include <unordered_map>

namespace lockstep::replica {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;
using CompiledArgs = torch::dynamo::autograd::CompiledNodeArgs;
/// A shared_ptr before PyTorch 2.13, and an intrusive_ptr since.
using NodePtr = decltype(autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

/// Finds live objects by key. Never destroyed, because autograd's threads may outlive statics.
template <typename Key, typename Value>
struct Registry {
  static Registry& instance() {
    static auto* const registry = new Registry;
    return *registry;
  }

  template <typename Make>
  std::shared_ptr<Value> find_or(Key key, Make make) {
    const std::scoped_lock lock(mutex);
    std::shared_ptr<Value> value = entries[key].lock();
    if (!value) {
      entries[key] = value = make();
    }
    return value;
  }

  void forget(Key key) {
    const std::scoped_lock lock(mutex);
    if (const auto entry = entries.find(key); entry != entries.end() && entry->second.expired()) {
      entries.erase(entry);
    }
  }

  std::mutex mutex;
  std::unordered_map<Key, std::weak_ptr<Value>> entries;
};

// Hooks are never removed, since autograd may be walking their list. They go quiet instead.
template <typename Base, typename Target>
class WeakHook : public Base {
 public:
  explicit WeakHook(std::weak_ptr<Target> target) : target(std::move(target)) {}

  void compiled_args(CompiledArgs& /*args*/) const override {
    TORCH_CHECK(
        target.expired(),
        "Lockstep cannot average gradients under compiled autograd, which would skip its "
        "hooks. Turn torch._dynamo.config.compiled_autograd off; torch.compile itself works.");
  }

  std::weak_ptr<Target> target;
};

class OnOutput final : public WeakHook<autograd::FunctionPreHook, Listener> {
 public:
  using WeakHook::WeakHook;

  variable_list operator()(const variable_list& gradients) override {
    if (const auto listener = target.lock()) {
      const auto* chosen = autograd::get_current_graph_task_exec_info();
      listener->on_output(chosen == nullptr || chosen->empty());
    }
    return gradients;
  }
};

/// Hands a listener on to the pass that encloses the one that enlisted it.
class AfterNestedPass final : public WeakHook<autograd::FunctionPostHook, Listener> {
 public:
  using WeakHook::WeakHook;

  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    if (auto listener = std::exchange(target, {}).lock()) {
      enlist(std::move(listener));
    }
    return outputs;
  }
};

/// The listeners of one graph task. Its final callback owns it.
class Pass {
 public:
  using All = Registry<int, Pass>;

  explicit Pass(int id) : id_(id) {}
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;
  ~Pass() { All::instance().forget(id_); }

  void add(std::shared_ptr<Listener> listener) {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::find(listeners_, listener) == listeners_.end()) {
      listeners_.push_back(std::move(listener));
    }
  }

  void end() {
    std::vector<std::shared_ptr<Listener>> listeners = std::move(listeners_);
    // A node is running only if this pass is nested in it, as under reentrant checkpointing.
    if (const auto node = autograd::get_current_node()) {
      for (const std::shared_ptr<Listener>& listener : listeners) {
        node->add_post_hook(std::make_unique<AfterNestedPass>(listener));
      }
      return;
    }
    std::ranges::sort(listeners, {}, &Listener::order);
    std::ranges::for_each(listeners, &Listener::before_all_rounds);
    std::ranges::for_each(listeners, &Listener::close_round);
    std::ranges::for_each(listeners, &Listener::after_all_rounds);
  }

 private:
  int id_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Listener>> listeners_;
};

}  // namespace

int current_pass() { return autograd::get_current_graph_task_id(); }

void enlist(std::shared_ptr<Listener> listener) {
  bool first = false;
  const std::shared_ptr<Pass> pass = Pass::All::instance().find_or(current_pass(), [&] {
    first = true;
    return std::make_shared<Pass>(current_pass());
  });
  pass->add(std::move(listener));
  if (first) {
    autograd::Engine::get_default_engine().queue_callback([pass] { pass->end(); });
  }
}

void keep_backward_on_this_thread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

void note_change(const at::Tensor& tensor) {
  if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

bool needs_a_view_to_be_tapped(const at::Tensor& output) {
  return output.requires_grad() && output.is_leaf() && output.layout() == at::kStrided;
}

void tap_output(const at::Tensor& output, const std::weak_ptr<Listener>& listener) {
  // Changing a view in place rewrites its history, so that backward goes to its base instead.
  for (const at::TensorBase* tensor : {static_cast<const at::TensorBase*>(&output),
                                       output.is_view() ? &output._base() : nullptr}) {
    if (tensor != nullptr && tensor->grad_fn()) {
      tensor->grad_fn()->add_pre_hook(std::make_unique<OnOutput>(listener));
    }
  }
}

/// The hook that counts. It sits on the node, where users' hooks cannot displace it.
class Tap::AfterAccumulation final : public WeakHook<autograd::FunctionPostHook, Tap> {
 public:
  using WeakHook::WeakHook;

  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    if (const auto tap = target.lock()) {
      tap->fire(inputs.front());
    }
    return outputs;
  }
};

/// A cast gives the parameter a new node. This hook sits on the tensor, survives that, and runs
/// just in time to put the other one on the new node.
class Tap::Sentinel final : public WeakHook<autograd::FunctionPreHook, Tap> {
 public:
  using WeakHook::WeakHook;

  variable_list operator()(const variable_list& gradients) override {
    if (const auto tap = target.lock()) {
      tap->arm();
      tap->armed_in_ = current_pass();
    }
    return gradients;
  }
};

// The node has to be held, or it dies with its hooks. The parameter is reached through it, because
// swap_tensors refuses a tensor that anything else holds.
struct Tap::Hooks {
  NodePtr node;
  at::Tensor parameter;   // if it has no node
  at::DimVector shape{};  // which the node holds gradients to
};

Tap::Tap(const at::Tensor& parameter)
    : hooks_(std::make_unique<Hooks>(Hooks{{}, parameter})),
      parameter_(&hooks_->parameter),
      key_(parameter.unsafeGetTensorImpl()) {}

Tap::~Tap() { Registry<const void*, Tap>::instance().forget(key_); }

std::shared_ptr<Tap> Tap::of(const at::Tensor& parameter) {
  std::shared_ptr<Tap> tap = Registry<const void*, Tap>::instance().find_or(
      parameter.unsafeGetTensorImpl(), [&] { return std::shared_ptr<Tap>(new Tap(parameter)); });
  tap->arm();
  return tap;
}

void Tap::arm() {
  const at::Tensor& tensor = parameter();
  if (!(tensor.is_floating_point() || tensor.is_complex()) || tensor.is_inference() ||
      !tensor.is_leaf()) {
    return;
  }
  auto& hooks = autograd::impl::materialize_autograd_meta(tensor)->hooks_;
  const auto is_sentinel = [](const auto& hook) {
    return dynamic_cast<Sentinel*>(hook.get()) != nullptr;
  };
  if (const auto hook = std::ranges::find_if(hooks, is_sentinel); hook == hooks.end()) {
    hooks.push_back(std::make_unique<Sentinel>(weak_from_this()));
  } else if (auto& sentinel = static_cast<Sentinel&>(**hook); sentinel.target.expired()) {
    sentinel.target = weak_from_this();
  }
  if (hooks_->node && tensor.sizes() != at::IntArrayRef(hooks_->shape)) {
    // Its `.data` was replaced. Unless we held it, the node would have died with the last graph.
    autograd::impl::get_autograd_meta(tensor)->grad_accumulator_.reset();
    for (const std::weak_ptr<Subscription>& known : subscriptions_) {
      if (const auto subscription = known.lock()) {
        subscription->fresh = true;
      }
    }
  } else if (hooks_->node && autograd::impl::try_get_grad_accumulator(tensor) == hooks_->node) {
    return;
  }
  // A frozen parameter gets its node now, so that unfreezing it needs no notice.
  const bool trainable = tensor.requires_grad();
  tensor.set_requires_grad(true);
  NodePtr node = autograd::impl::grad_accumulator(tensor);
  tensor.set_requires_grad(trainable);
  node->add_post_hook(std::make_unique<AfterAccumulation>(weak_from_this()));
  *hooks_ = {std::move(node), {}, at::DimVector(tensor.sizes())};
  parameter_ = &static_cast<autograd::AccumulateGrad&>(*hooks_->node).variable;
}

std::shared_ptr<Subscription> Tap::subscribe(std::weak_ptr<Listener> listener) {
  std::erase_if(subscriptions_, [](const auto& known) { return known.expired(); });
  for (const std::weak_ptr<Subscription>& known : subscriptions_) {
    if (auto existing = known.lock(); existing && existing->listener.lock() == listener.lock()) {
      return existing;
    }
  }
  auto added =
      std::make_shared<Subscription>(Subscription{shared_from_this(), std::move(listener)});
  subscriptions_.push_back(added);
  return added;
}

bool Tap::held_back() const {
  return subscriptions_.size() > 1 && std::ranges::any_of(subscriptions_, [](const auto& known) {
           const auto subscription = known.lock();
           const auto listener = subscription ? subscription->listener.lock() : nullptr;
           return listener && !listener->syncing();
         });
}

void Tap::fire(const at::Tensor& incoming) {
  const at::Tensor& gradient = parameter().grad();
  if (incoming.defined() && gradient.defined() && incoming.has_storage() &&
      gradient.has_storage() && gradient.is_alias_of(incoming)) {
    adopted = true;
  }
  touched = true;
  ++gradients;
  if (held_back()) {
    return;
  }
  for (const std::weak_ptr<Subscription>& known : subscriptions_) {
    const auto subscription = known.lock();
    const auto listener = subscription ? subscription->listener.lock() : nullptr;
    if (listener && listener->syncing()) {
      listener->on_gradient(*subscription);
    }
  }
}

}  // namespace lockstep::replica
