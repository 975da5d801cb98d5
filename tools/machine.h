#pragma once

#include <string>

// What a report says about this machine.
namespace verbshim::tools {

inline constexpr const char* kUnlimited = "unlimited";

std::string describe_system();
std::string describe_processor();
std::string locked_memory_limit();

}  // namespace verbshim::tools
