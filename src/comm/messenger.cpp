#include "comm/messenger.hpp"

#include <c10/util/ScopeExit.h>

#include <thread>

#include "watch/language.hpp"
#include "watch/text.hpp"

namespace lockstep::comm {
namespace {

using namespace std::chrono_literals;
using shm::Transfer;

// c10d makes a blocking send of an isend and a wait. Waking a helper for each would cost more than
// the transfer, so the sweeper looks by itself, this often.
constexpr auto kSweep = 1ms;
constexpr auto kLinger = 500ms;
/// On the engine, a transfer that nobody waits for needs a thread. Beyond this many, they take
/// turns.
constexpr size_t kMaxFollowers = 64;

}  // namespace

Messenger::Messenger(Circle circle)
    : circle_(std::move(circle)),
      stream_(circle_.job->watch(), circle_.key, circle_.title, circle_.ranks),
      route_(make_route(circle_)) {}

void Messenger::start(const std::shared_ptr<Post>& post) {
  stream_.check();
  watch::census::note_call();
  count_bulk(post->signature);
  post->id = {.role = post->sending ? watch::Role::send : watch::Role::receive,
              .stream = stream_.id(),
              .peer = post->peer < 0 ? -1 : circle_.ranks[post->peer],
              .tag = post->tag};
  const std::scoped_lock lock(mutex_);
  stream_.check();
  route_->start(post);
  post->posting = stream_.post(post->id);
  post->entry = open_.insert(open_.end(), post);
  post->started = last_start_ = shm::Clock::now();
  if (!std::exchange(sweeping_, true)) {
    circle_.job->helpers().run_quietly([self = shared_from_this()] { self->sweep(); });
  }
}

void Messenger::settle(Post& post, const std::exception_ptr& error) {
  OnDone on_done;  // holds tensors, so it is released outside the locks
  std::shared_ptr<Post> entry;
  std::call_once(post.settled, [&] {
    on_done = std::exchange(post.on_done, nullptr);
    on_done(error);
    stream_.withdraw(post.posting);
    const std::scoped_lock lock(mutex_);
    entry = std::move(*post.entry);
    open_.erase(post.entry);
    post.listed = false;
  });
}

bool Messenger::wait(Post& post, Timeout limit, Timeout timeout, const std::string* site) {
  if (post.state != Transfer::State::done) {
    stream_.check();
    watch::census::note_call();
    ++waiters_;
    ++post.followers;
    const auto leave = c10::make_scope_exit([&] {
      --post.followers;
      --waiters_;
    });
    Wait wait(stream_, post.id, post.signature, timeout, site);
    const std::span peers =
        post.peer < 0 ? std::span(stream_.ranks()) : std::span<const int>(&post.id.peer, 1);
    const auto await = [&](const auto& tick) {
      route_->await(post, circle_.job->patience(), tick);
    };
    if (!within(limit, await, [&] { wait.waiting_for(peers); })) {
      return false;
    }
    if (post.broken) {
      wait.disconnected(peers);
    }
    if (post.state == Transfer::State::mismatched) {
      wait.mismatched(
          watch::concat("Rank ", circle_.global_rank(post.source), " sent ",
                        post.describe(post.offered), ", and rank ", circle_.global_rank(circle_.me),
                        " expected ", post.describe(post.label),
                        ". A send and its receive need the same dtype and size."),
          {&circle_.ranks[post.source], 1});
    }
  }
  settle(post, nullptr);
  return true;
}

void Messenger::attend(const std::shared_ptr<Post>& post) {
  std::string site = post->attended ? "" : watch::language().call_site();  // which may throw
  if (post->attended.exchange(true)) {
    return;
  }
  circle_.job->helpers().run([self = shared_from_this(), post, site = std::move(site)] {
    try {
      self->wait(*post, watch::kForever, watch::kForever, &site);
    } catch (const std::exception&) {
      self->follow(post);
    }
  });
}

bool Messenger::follow(const std::shared_ptr<Post>& post, const std::function<bool()>& give_up) {
  try {
    // An engine cannot take a receive back, so one outlives its group until the job ends.
    const auto check = [&] { route_->moves_all() ? stream_.check() : stream_.watch().check(); };
    check();
    route_->await(*post, shm::Patience::crowded(), [&] {
      check();
      if (give_up && give_up()) {
        throw LimitPassed();
      }
    });
    conclude(post);
  } catch (const LimitPassed&) {
    return false;
  } catch (const std::exception&) {
    route_->close();
    settle(*post, std::current_exception());
  }
  return true;
}

void Messenger::conclude(const std::shared_ptr<Post>& post) {
  if (post->state == Transfer::State::done) {
    settle(*post, nullptr);
  } else if (post->state == Transfer::State::mismatched && post->followers == 0) {
    attend(post);
  }
}

std::vector<std::shared_ptr<Post>> Messenger::open_posts() {
  const std::scoped_lock lock(mutex_);
  return {open_.begin(), open_.end()};
}

void Messenger::follow_in_background(const std::shared_ptr<Post>& post) {
  ++followers_;
  ++post->followers;
  {
    const std::scoped_lock lock(mutex_);
    if (post->listed) {  // to the back, so that the others get their turn first
      open_.splice(open_.end(), open_, post->entry);
    }
  }
  circle_.job->helpers().run_quietly([self = shared_from_this(), post] {
    self->follow(post, [&] { return self->followers_ >= kMaxFollowers; });
    --post->followers;
    --self->followers_;
  });
}

void Messenger::sweep() {
  for (;; std::this_thread::sleep_for(kSweep)) {
    const shm::Clock::time_point now = shm::Clock::now();
    bool moving = route_->moves_all();
    for (const std::shared_ptr<Post>& post : open_posts()) {
      if (post->followers > 0 || post->attended) {
        continue;
      }
      if (moving && waiters_ == 0) {  // until one of them takes a whole tick
        moving = follow(post, [] { return true; });
      } else if (post->ended()) {
        follow(post);
      } else if (!route_->moves_all() && now - post->started > kSweep &&
                 followers_ < kMaxFollowers) {
        follow_in_background(post);
      }
    }
    const std::scoped_lock lock(mutex_);
    if (open_.empty() && (now - last_start_ > kLinger || !stream_.watch().healthy())) {
      sweeping_ = false;
      return;
    }
  }
}

void Messenger::close() {
  std::unique_lock lock(mutex_);
  stream_.close();
  lock.unlock();
  route_->close();
}

}  // namespace lockstep::comm
