#pragma once

#include <atomic>

#include "common/scope.h"

namespace verbshim {

// Counts what depends on a verbs object, which may not be destroyed until nothing does.
class Users {
 public:
  class Use : NonCopyable {
   public:
    explicit Use(Users& users) : users_(users) { ++users.count_; }
    ~Use() { --users_.count_; }

   private:
    Users& users_;
  };

  [[nodiscard]] bool any() const { return count_ != 0; }

 private:
  std::atomic<unsigned> count_{0};
};

}  // namespace verbshim
