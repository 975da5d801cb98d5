#pragma once

#include <string_view>

// Whether text that could not be understood may have been meant to set pool_allow.
namespace verbshim::settings {

// It holds that key, with up to two slips of the pen, and does not just say "any".
bool names_pool_allow(std::string_view text);

// The same, or it holds an IP address or the word "allow" or "deny". For text that has no known
// key.
bool looks_like_a_restriction(std::string_view text);

}  // namespace verbshim::settings
