#pragma once

#include "tools/command_line.h"
#include "tools/hosts/meeting.h"

// The options that check and bench share.
namespace verbshim::tools {

void add_port_options(CLI::App& command, PortChoice& choice, const char* device_help);
// Returns --server.
CLI::Option* add_meeting_options(CLI::App& command, Meeting& meeting);

}  // namespace verbshim::tools
