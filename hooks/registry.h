#pragma once

#include "emul/context/async_events.h"

namespace verbshim {

class Context;

// Owns the hooked contexts of the process, and finds them for the hooks that are handed no verbs
// object. process_lock() guards it, and each call takes that.
class Registry {
 public:
  static Registry& instance();

  Context& add(std::unique_ptr<Context> context);
  std::unique_ptr<Context> remove(const ibv_context* context);

  Context* find(const ibv_context* context);
  // The context that was opened last with this descriptor, if that one is hooked.
  Context* find_by_command_fd(int fd);
  void note_unhooked(int command_fd);
  std::shared_ptr<AsyncEvents> find_events(int visible_fd);

 private:
  // irdma frees a context that fails to open without telling libibverbs, so these pointers may
  // dangle. They are compared, and never followed.
  std::unordered_map<int, const ibv_context*> by_command_fd_;
  std::unordered_map<const ibv_context*, std::unique_ptr<Context>> contexts_;
};

}  // namespace verbshim
