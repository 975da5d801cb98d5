#pragma once

#include "tools/hosts/findings.h"
#include "tools/output/json.h"

namespace verbshim::tools {

// Null for an end that was not reached.
Json json_of(const std::optional<Host>& host);
// The version, the hosts, the tests and the problems.
Json json_of(const Findings& findings);

}  // namespace verbshim::tools
