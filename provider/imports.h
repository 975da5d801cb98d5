#pragma once

#include <string_view>
#include <vector>

namespace verbshim {

// A place where a loaded library keeps the address of a function that it imports.
struct Import {
  void** slot;
  bool read_only;

  // Returns false if the page cannot be made writable.
  [[nodiscard]] bool redirect(void* target) const;
};

// The imports of `symbol` by the loaded objects that hold `address`, if that is given, and whose
// path contains `name`. Those that lead to a renamed copy of libibverbs are left out.
std::vector<Import> find_imports(std::string_view symbol, const void* address = nullptr,
                                 std::string_view name = "");

// Whether an object whose path contains `name` was loaded before the one that holds `address`.
bool loaded_earlier(std::string_view name, const void* address);

}  // namespace verbshim
