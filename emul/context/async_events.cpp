#include "emul/context/async_events.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <csignal>

namespace verbshim {
namespace {

thread_local bool last_event_was_real = true;

bool concerns_qp(uint32_t type) {
  constexpr std::array kTypes{IBV_EVENT_QP_FATAL,      IBV_EVENT_QP_REQ_ERR,
                              IBV_EVENT_QP_ACCESS_ERR, IBV_EVENT_COMM_EST,
                              IBV_EVENT_SQ_DRAINED,    IBV_EVENT_PATH_MIG,
                              IBV_EVENT_PATH_MIG_ERR,  IBV_EVENT_QP_LAST_WQE_REACHED};
  return std::ranges::count(kTypes, type) != 0;
}

// read() goes on after a handler with SA_RESTART and poll() does not. Which signal came is unknown,
// so the wait is given up only if some handler could have asked for that.
bool some_handler_interrupts() {
  for (int number = 1; number < NSIG; ++number) {
    const bool from_a_fault = number == SIGSEGV || number == SIGBUS || number == SIGFPE ||
                              number == SIGILL || number == SIGABRT;
    struct sigaction action {};
    if (!from_a_fault && sigaction(number, nullptr, &action) == 0 && action.sa_handler != SIG_DFL &&
        action.sa_handler != SIG_IGN && (action.sa_flags & SA_RESTART) == 0) {
      return true;
    }
  }
  return false;
}

}  // namespace

AsyncEvents::AsyncEvents(const Device& device, int real_fd)
    : device_(device),
      real_fd_(real_fd),
      own_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      visible_(epoll_create1(EPOLL_CLOEXEC)) {
  for (const int fd : {real_fd, own_.get()}) {
    epoll_event interest{.events = EPOLLIN, .data = {}};
    check(epoll_ctl(visible_.get(), EPOLL_CTL_ADD, fd, &interest));
  }
  make_non_blocking(real_fd);
}

void AsyncEvents::raise(ibv_event_type type, void* element) {
  const NoCancel no_cancel;
  const Guard guard(lock_);
  reported_.try_emplace(element, 0);
  queue_.push_back({.element = reinterpret_cast<uintptr_t>(element),
                    .event_type = static_cast<uint32_t>(type),
                    .reserved = 0});
  eventfd_write(own_.get(), 1);
}

bool AsyncEvents::take_own(ib_uverbs_async_event_desc& event) {
  const NoCancel no_cancel;
  const Guard guard(lock_);
  if (queue_.empty()) return false;
  event = queue_.front();
  queue_.pop_front();
  ++reported_.find(reinterpret_cast<void*>(event.element))->second;
  eventfd_t ignored = 0;
  if (queue_.empty()) eventfd_read(own_.get(), &ignored);
  return true;
}

// The plugin's own objects report here only where the kernel has a single event descriptor.
bool AsyncEvents::swallow(const ib_uverbs_async_event_desc& event) {
  ibv_async_event parsed{};
  parsed.event_type = static_cast<ibv_event_type>(event.event_type);
  if (concerns_qp(event.event_type)) {
    parsed.element.qp = reinterpret_cast<ibv_qp*>(event.element);
    if (parsed.element.qp->qp_context != Device::hidden_mark()) return false;
  } else if (event.event_type == IBV_EVENT_CQ_ERR) {
    parsed.element.cq = reinterpret_cast<ibv_cq*>(event.element);
    if (parsed.element.cq->cq_context != Device::hidden_mark()) return false;
  } else if (event.event_type == IBV_EVENT_SRQ_ERR) {
    parsed.element.srq = reinterpret_cast<ibv_srq*>(event.element);
    if (parsed.element.srq->srq_context != Device::hidden_mark()) return false;
  } else {
    return false;
  }
  device_.ops.async_event(device_.context(), &parsed);
  ibv_ack_async_event(&parsed);
  return true;
}

ssize_t AsyncEvents::read(ib_uverbs_async_event_desc& event) {
  for (;;) {
    // The device's first: a queue pair's fault comes before its LAST_WQE_REACHED.
    const ssize_t length = ::read(real_fd_, &event, sizeof(event));
    last_event_was_real = true;
    if (length == sizeof(event) && swallow(event)) continue;
    if (length >= 0 || errno != EAGAIN) return length;
    if (take_own(event)) {
      last_event_was_real = false;
      return sizeof(event);
    }
    if ((fcntl(visible_.get(), F_GETFL) & O_NONBLOCK) != 0) {
      errno = EAGAIN;
      return -1;
    }
    pollfd readable{.fd = visible_.get(), .events = POLLIN, .revents = 0};
    if (poll(&readable, 1, -1) < 0) {
      const int error = errno;
      if (error == EINTR && !some_handler_interrupts()) continue;
      errno = error;
      return -1;
    }
  }
}

bool AsyncEvents::last_was_real() { return last_event_was_real; }

void AsyncEvents::add_proxy(const void* real, void* proxy) {
  const Guard guard(lock_);
  reported_.try_emplace(proxy, 0);
  proxies_[real] = proxy;
}

void AsyncEvents::remove_proxy(const void* real, const void* proxy) {
  const Guard guard(lock_);
  // The address of a destroyed object may be another's by now.
  const auto found = proxies_.find(real);
  if (found != proxies_.end() && found->second == proxy) proxies_.erase(found);
}

template <typename Object>
bool AsyncEvents::translate(ibv_async_event& event, Object*& element, const void* context_field) {
  void* proxy = nullptr;
  {
    const Guard guard(lock_);
    const auto found = proxies_.find(element);
    if (found == proxies_.end() || context_field != found->second) return false;
    proxy = found->second;
    if (const auto count = reported_.find(proxy); count != reported_.end()) ++count->second;
  }
  ibv_ack_async_event(&event);
  element = static_cast<Object*>(proxy);
  return true;
}

bool AsyncEvents::translate(ibv_async_event& event) {
  auto& element = event.element;
  if (concerns_qp(event.event_type)) return translate(event, element.qp, element.qp->qp_context);
  return event.event_type == IBV_EVENT_CQ_ERR &&
         translate(event, element.cq, element.cq->cq_context);
}

void AsyncEvents::retire(const void* element, pthread_mutex_t& mutex, pthread_cond_t& changed,
                         uint32_t& acknowledged) {
  uint32_t reported = 0;
  {
    const Guard guard(lock_);
    const auto found = reported_.find(element);
    if (found == reported_.end()) return;
    reported = found->second;
    reported_.erase(found);
    std::erase_if(queue_, [element](const ib_uverbs_async_event_desc& event) {
      return event.element == reinterpret_cast<uintptr_t>(element);
    });
    eventfd_t ignored = 0;
    if (queue_.empty()) eventfd_read(own_.get(), &ignored);
  }
  if (closing_) return;
  pthread_mutex_lock(&mutex);
  while (acknowledged < reported) pthread_cond_wait(&changed, &mutex);
  // A CQ is the vendor's, which goes on to compare what is left with the kernel's count.
  acknowledged -= reported;
  pthread_mutex_unlock(&mutex);
}

}  // namespace verbshim
