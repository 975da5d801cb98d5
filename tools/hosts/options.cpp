#include "tools/hosts/options.h"

namespace verbshim::tools {

void add_port_options(CLI::App& command, PortChoice& choice, const char* device_help) {
  command.add_option("-d,--device", choice.device, device_help)->type_name("NAME");
  add_number(command, "-i,--port", choice.port, 1, UINT8_MAX, "Default: the first active port.");
  add_number(command, "-g,--gid-index", choice.gid_index, 0, UINT8_MAX,
             "Default: a RoCE v2 address if there is one.");
}

CLI::Option* add_meeting_options(CLI::App& command, Meeting& meeting) {
  // An empty variable in a script must not turn into a test of this host alone.
  const auto is_named = [](const std::string& name) { return name.empty() ? "it is empty" : ""; };
  CLI::Option* host =
      command.add_option("HOST", meeting.host, "Be the client of the server on this host.")
          ->check(is_named)
          ->type_name("");
  CLI::Option* server =
      command.add_flag("-s,--server", meeting.serve, "Wait for one client on another host.");
  server->excludes(host);
  command.add_option("--bind", meeting.bind, "Listen on this address only.")
      ->type_name("ADDRESS")
      ->needs(server);
  CLI::Option* port = add_number(command, "-p,--tcp-port", meeting.tcp_port, 0, UINT16_MAX, "");
  port->description("Where the two meet. Default: " + std::to_string(meeting.tcp_port) + ".");
  command.callback([&meeting, port] {
    if (port->count() != 0 && !meeting.is_between_hosts())
      throw CLI::RequiresError("--tcp-port", "--server or a HOST");
  });
  return server;
}

}  // namespace verbshim::tools
