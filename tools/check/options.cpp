#include "tools/check/check.h"
#include "tools/command_line.h"

namespace verbshim::tools {
namespace {

CLI::App* add_check(CLI::App& app, CheckRequest& request) {
  CLI::App* command = app.add_subcommand("check", "Test each emulated feature in loopback");
  command->add_option("-d,--device", request.device, "Only this device.")->type_name("NAME");
  add_number(*command, "-i,--port", request.port, 1, UINT8_MAX, "Default: the first active port.");
  add_number(*command, "-g,--gid-index", request.gid_index, 0, UINT8_MAX,
             "Default: a RoCE v2 address if there is one.");
  return command;
}

}  // namespace

void add_check_commands(CLI::App& app, Commands& commands) {
  const auto request = std::make_shared<CheckRequest>();
  CLI::App* parser = add_check(app, *request);
  const auto format = add_format(*parser);
  commands.push_back({parser, [=] { return check(*request, *format); }});
}

}  // namespace verbshim::tools
