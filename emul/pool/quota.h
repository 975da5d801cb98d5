#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

namespace verbshim {

// pool_size is per process and device, while each context has a pool: they share one of these.
class Quota {
 public:
  class Holder {
   public:
    // Another pool wants a place. Called under process_lock(), so it may only take a note.
    virtual void ask_for_room() = 0;
    [[nodiscard]] virtual uint64_t identity() const = 0;

   protected:
    ~Holder() = default;

   private:
    friend Quota;
    std::atomic<uint32_t> places_{0};
  };

  static std::shared_ptr<Quota> join(const std::string& device, Holder& holder);
  void leave(Holder& holder);

  bool take(Holder& holder, uint32_t limit);
  void give_back(Holder& holder);
  // Each holder that is asked gives up a place, so only `wanted` are. A new `turn` asks others.
  void ask_others(const Holder& asker, uint32_t wanted, uint64_t turn);
  bool is_held_by(uint64_t identity);

 private:
  std::atomic<uint32_t> used_{0};
  std::vector<Holder*> holders_;  // Guarded by process_lock().
};

}  // namespace verbshim
