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

// The imports of `symbol` by every loaded object, or only by the one that holds `address`.
std::vector<Import> find_imports(std::string_view symbol, const void* address = nullptr);
// The same for the objects whose path contains `name`.
std::vector<Import> find_imports_of(std::string_view name, std::string_view symbol);

// Whether an object whose path contains `name` was loaded before the one that holds `address`.
bool loaded_earlier(std::string_view name, const void* address);

}  // namespace verbshim
