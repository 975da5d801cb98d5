#pragma once

#include "tools/hosts/host.h"
#include "tools/outcome.h"

// What the hosts tell each other, as one line of JSON.
namespace verbshim::tools {

std::string encode(const Host& host);
// Only the end of a long log is kept, with each line once.
std::string encode(const Outcome& outcome);

// These throw ControlError for anything that encode() could not have written. Fields that they do
// not know are ignored.
Host decode_host(const std::string& text);
Outcome decode_outcome(const std::string& text);

}  // namespace verbshim::tools
