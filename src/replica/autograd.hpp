// Everything that Lockstep needs from autograd. Its private interfaces appear only in autograd.cpp.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::replica {

class Tap;
struct Subscription;

/// A replica, as autograd sees it.
class Listener {
 public:
  Listener() = default;
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  virtual ~Listener() = default;

  /// False inside no_sync().
  virtual bool syncing() const = 0;
  /// A gradient has been accumulated.
  virtual void on_gradient(Subscription& parameter) = 0;
  /// A backward pass is going through the wrapper's output. Unless it is `plain`, it is one of
  /// autograd.grad() or backward(inputs=...), and may want no parameter at all.
  virtual void on_output(bool plain) = 0;

  /// Listeners that one pass has enlisted close in this order.
  virtual uint64_t order() const = 0;
  /// Called on all of them before the first closes.
  virtual void before_all_rounds() = 0;
  virtual void close_round() = 0;
  /// Called when all of them have closed.
  virtual void after_all_rounds() = 0;
};

/// Call after writing to its memory, so that a graph that saved the old values fails.
void note_change(const at::Tensor& tensor);

/// An input that comes back as it is has no node of its own to hook.
bool needs_a_view_to_be_tapped(const at::Tensor& output);

/// Identifies the innermost backward pass that this thread is in.
int current_pass();

/// Has the listener's round closed, once, when the outermost backward pass ends.
/// If that pass throws, nothing is closed.
void enlist(std::shared_ptr<Listener> listener);

/// Has this thread run its backward passes itself, on devices too. On autograd's own threads a
/// round would have no line of the user's to name, would not hear Ctrl-C, and would hide deadlocks.
void keep_backward_on_this_thread();

void tap_output(const at::Tensor& output, const std::weak_ptr<Listener>& listener);

/// Reports one parameter's gradients to the replicas that hold it.
class Tap : public std::enable_shared_from_this<Tap> {
 public:
  /// There is one tap per parameter, however many replicas share it.
  static std::shared_ptr<Tap> of(const at::Tensor& parameter);
  Tap(const Tap&) = delete;
  Tap& operator=(const Tap&) = delete;
  ~Tap();

  const at::Tensor& parameter() const { return *parameter_; }
  /// Puts back the hooks that a cast, or a user's own hook, has removed.
  void arm();
  /// The backward pass in which it last did that by itself.
  bool armed_in(int pass) const { return armed_in_ == pass; }

  /// The listener hears of gradients for as long as the result lives, which also keeps the tap.
  std::shared_ptr<Subscription> subscribe(std::weak_ptr<Listener> listener);
  /// Whether one of the replicas that hold the parameter is inside no_sync().
  bool held_back() const;

  /// A gradient has come since the last round.
  std::atomic<bool> touched{false};
  /// `.grad` took over the incoming tensor, whose memory may be someone else's too.
  std::atomic<bool> adopted{false};
  std::atomic<uint64_t> gradients{0};

 private:
  struct Hooks;
  class AfterAccumulation;
  class Sentinel;

  explicit Tap(const at::Tensor& parameter);
  void fire(const at::Tensor& incoming);

  std::unique_ptr<Hooks> hooks_;
  const at::Tensor* parameter_;  // in the hooks
  std::optional<int> armed_in_;
  const void* key_;
  std::vector<std::weak_ptr<Subscription>> subscriptions_;
};

/// One replica's hold on one parameter.
struct Subscription {
  const at::Tensor& tensor() const { return tap->parameter(); }

  std::shared_ptr<Tap> tap;
  std::weak_ptr<Listener> listener;

  // The listener's own notes.
  std::string name{};
  bool fresh = true;  // the ranks have not yet agreed on its values
};

}  // namespace lockstep::replica
