#include "tools/command_line.h"
#include "tools/status/status.h"

namespace verbshim::tools {
namespace {

CLI::App* add_status(CLI::App& app, StatusRequest& request) {
  CLI::App* command =
      app.add_subcommand("status", "Show whether the plugin loads and what it emulates");
  command->add_option("-d,--device", request.device, "Only this device.")->type_name("NAME");
  command->add_option("--program", request.program, "As this program would find things.")
      ->type_name("NAME");
  return command;
}

}  // namespace

void add_status_commands(CLI::App& app, Commands& commands) {
  const auto request = std::make_shared<StatusRequest>();
  CLI::App* parser = add_status(app, *request);
  const auto format = add_format(*parser);
  commands.push_back({parser, [=] { return status(*request, *format); }});
}

}  // namespace verbshim::tools
