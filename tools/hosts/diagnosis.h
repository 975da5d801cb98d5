#pragma once

#include "tools/hosts/findings.h"

namespace verbshim::tools {

// Why nothing can pass between these two ports, if so. Both hosts must have one.
std::optional<Advice> address_mismatch(const Host& client, const Host& server);

// Adds to `problems` the cause of each failure, and what would make programs fail even though the
// tests passed. Both hosts must have a port.
void diagnose(Findings& findings);

}  // namespace verbshim::tools
