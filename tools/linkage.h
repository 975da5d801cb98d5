#pragma once

#include <string>
#include <vector>

// What the dynamic loader would load for another program. The program is never run.
namespace verbshim::tools {

inline constexpr const char* kLibibverbsName = "libibverbs.so.1";

struct Linkage {
  enum class Kind {
    linked,       // It loads libibverbs as it starts.
    at_run_time,  // It does not, and would find this one if it asked later.
    renamed,      // It brings a copy that has another name.
    not_found,    // It would find none.
    not_dynamic,  // It is linked statically, or is no program for this machine.
  };

  std::string binary;  // For a script, its interpreter.
  Kind kind = Kind::not_dynamic;
  std::string libibverbs;            // Empty for the last two kinds.
  std::vector<std::string> vendors;  // The vendors' libraries that it links, such as libmlx5.
};

// Looks along PATH if `name` has no slash. Returns an empty string if there is no such file.
std::string find_program(const std::string& name);

// `program` is the path of a program, a script or a shared library.
Linkage examine_linkage(const std::string& program);

// What `plugin` needs and would not get in a process of `binary` that has loaded `libibverbs`, in
// the loader's words. Empty if nothing.
std::string unmet_need(const std::string& binary, const std::string& libibverbs,
                       const std::string& plugin);

// Starts this command again with the libraries of `linkage`, and returns in that new process.
// resume_after_restart() must come before any other function here.
void restart_with(const Linkage& linkage);
void resume_after_restart();

}  // namespace verbshim::tools
