#include "xla_ffi/runtime/disposal.h"

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

namespace jax_fattn {
namespace {

class Worker {
 public:
  Worker() { std::thread(&Worker::Run, this).detach(); }

  void Add(std::function<void()> job) {
    std::lock_guard<std::mutex> lock(mutex_);
    jobs_.push_back(std::move(job));
    has_job_.notify_one();
  }

  // Lets the job in hand finish, unless the device is stuck, and starts no other.
  void Stop() { static_cast<void>(working_.try_lock_for(std::chrono::seconds(5))); }

 private:
  void Run() {
    while (true) {
      std::unique_lock<std::mutex> lock(mutex_);
      has_job_.wait(lock, [&] { return !jobs_.empty(); });
      const std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      std::lock_guard<std::timed_mutex> working(working_);
      job();
    }
  }

  std::mutex mutex_;
  std::timed_mutex working_;
  std::condition_variable has_job_;
  std::deque<std::function<void()>> jobs_;
};

Worker& TheWorker() {
  static Worker* const worker = [] {
    // Registered after CUDA's and cuDNN's own, so it runs before they are torn down.
    std::atexit([] { TheWorker().Stop(); });
    return new Worker;
  }();
  return *worker;
}

}  // namespace

void FreeInBackground(std::function<void()> free) { TheWorker().Add(std::move(free)); }

void WaitUntilFreed() {
  const auto done = std::make_shared<std::promise<void>>();
  std::future<void> reached = done->get_future();
  FreeInBackground([done] { done->set_value(); });
  reached.wait();
}

}  // namespace jax_fattn
