#include "comm/channel.hpp"

#include <limits>

#include "comm/relay.hpp"
#include "shm/team.hpp"

namespace lockstep::comm {

using watch::Role;

Channel::Channel(Circle circle, Role role)
    : circle_(std::move(circle)),
      role_(role),
      stream_(circle_.job->watch(), circle_.key, circle_.title, circle_.ranks) {
  if (circle_.spans_hosts()) {
    transport_ = std::make_unique<Relay>(circle_);
  } else {
    transport_ = std::make_unique<shm::Team>(circle_.party(), shm::Sizes::for_ranks(size()));
  }
}

watch::CallId Channel::id(const Ticket& ticket, bool in_background) const {
  watch::CallId call = id(ticket.number);
  if (ticket.signature.early) {
    call.role = in_background ? Role::bucket : Role::round;
  }
  return call;
}

void Channel::await_turn(uint64_t number, Wait& wait) {
  help(number);
  doorbell_.wait(
      shm::Patience::crowded(), [&] { return finished_ == number - 1; },
      [&] { wait.waiting_for({}); });
}

void Channel::abandon(const Signature& signature) {
  try {
    throw;
  } catch (const std::exception& error) {
    stream_.watch().abandon(signature.describe(), error.what());
  }
  const std::scoped_lock lock(mutex_);
  schedule();  // the queued calls fail too
}

bool Channel::has_due_ticket() const {
  return !queue_.empty() && (queue_.front()->number == finished_ + 1 || !stream_.watch().healthy());
}

std::shared_ptr<Ticket> Channel::take_ticket(uint64_t up_to) {
  if (!has_due_ticket() || queue_.front()->number > up_to) {
    return nullptr;
  }
  std::shared_ptr<Ticket> ticket = std::move(queue_.front());
  queue_.pop_front();
  --queued_;
  return ticket;
}

void Channel::schedule() {
  if (scheduled_ || !has_due_ticket()) {
    return;
  }
  circle_.job->helpers().run([self = shared_from_this()] {
    for (;;) {
      std::unique_lock lock(self->mutex_);
      const std::shared_ptr<Ticket> ticket =
          self->take_ticket(std::numeric_limits<uint64_t>::max());
      self->scheduled_ = ticket != nullptr;
      lock.unlock();
      if (!ticket) {
        return;
      }
      self->execute(*ticket, true);
    }
  });
  scheduled_ = true;
}

void Channel::help(uint64_t up_to) {
  for (;;) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Ticket> ticket = take_ticket(up_to);
    lock.unlock();
    if (!ticket) {
      return;
    }
    execute(*ticket, false);
  }
}

void Channel::execute(Ticket& ticket, bool in_background) {
  const watch::CallId call = id(ticket, in_background);
  try {
    stream_.check();
    Wait wait(stream_, call, ticket.signature,
              call.role == Role::bucket ? watch::kForever : ticket.timeout,
              in_background || !ticket.site.empty() ? &ticket.site : nullptr);
    wait.hold_a_turn();
    ticket.body(*transport_, wait);
  } catch (...) {
    ticket.error = std::current_exception();
    abandon(ticket.signature);
  }
  // These hold tensors, and releasing one may wait for Python's lock: that comes last.
  const Body body = std::exchange(ticket.body, nullptr);
  const OnDone on_done = std::exchange(ticket.on_done, nullptr);
  if (on_done) {
    on_done(ticket.error);
  }
  if (!ticket.error) {
    finish(ticket.number);
  }
  ticket.done = true;
  doorbell_.ring();
}

void Channel::submit(const std::shared_ptr<Ticket>& ticket) {
  stream_.watch().check();  // before the lock, which a forked child may have inherited locked
  const std::scoped_lock lock(mutex_);
  ticket->number = issue(ticket->signature);
  queue_.push_back(ticket);
  ++queued_;
  last_ticket_ = ticket;
  schedule();
}

bool Channel::wait(Ticket& ticket, Timeout limit) {
  if (!ticket.done) {
    stream_.watch().check_process();
    watch::census::note_call();
    if (limit == watch::kForever) {
      help(ticket.number);
    }
    Wait wait(stream_, id(ticket, false), ticket.signature, ticket.timeout);
    const auto await = [&](const auto& tick) {
      doorbell_.wait(shm::Patience::crowded(), [&] { return ticket.done.load(); }, tick);
    };
    if (!within(limit, await, [&] { wait.waiting_for({}); })) {
      return false;
    }
  }
  if (ticket.error) {
    stream_.watch().note_heard();
    std::rethrow_exception(ticket.error);
  }
  return true;
}

void Channel::await_helpers(const Signature& signature, shm::Doorbell& doorbell,
                            const std::function<bool()>& done) {
  Wait wait(stream_, {.role = Role::callbacks}, signature, watch::kForever);
  doorbell.wait(shm::Patience::crowded(), done, [&] { wait.waiting_for({}); });
}

void Channel::drain() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Ticket> last = last_ticket_.lock();
  lock.unlock();
  if (last && stream_.watch().healthy()) {
    wait(*last);
  }
}

void Channel::close() {
  const std::scoped_lock lock(mutex_);
  stream_.close();
  if (idle()) {
    transport_.reset();
  }
}

}  // namespace lockstep::comm
