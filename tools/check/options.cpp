#include "tools/hosts/options.h"
#include "tools/check/check.h"

namespace verbshim::tools {

void add_check_commands(CLI::App& app, Commands& commands) {
  const auto request = std::make_shared<CheckRequest>();
  CLI::App* parser =
      app.add_subcommand("check", "Test each feature, in loopback or between two hosts");
  add_port_options(*parser, request->choice, "Only this device.");
  add_meeting_options(*parser, request->meeting);
  const auto format = add_format(*parser);
  commands.push_back({parser, [=] {
                        return request->meeting.is_between_hosts()
                                   ? check_between_hosts(*request, *format)
                                   : check_in_loopback(request->choice, *format);
                      }});
}

}  // namespace verbshim::tools
