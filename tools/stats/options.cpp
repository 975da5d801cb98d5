#include <climits>

#include "tools/command_line.h"
#include "tools/stats/stats.h"

namespace verbshim::tools {
namespace {

CLI::App* add_stats(CLI::App& app, StatsRequest& request) {
  CLI::App* command = app.add_subcommand("stats", "Show the counters of running programs");
  add_number(*command, "PID", request.pid, 1, INT_MAX, "Only this process.");
  CLI::Option* watch = command->add_flag("-w,--watch", request.watch, "Report again and again.");
  add_number(*command, "--interval", request.interval_seconds, 1, 86400,
             "Seconds between reports. Default: 1.")
      ->needs(watch);
  add_number(*command, "--count", request.count, 1, INT_MAX, "Stop after this many reports.")
      ->needs(watch);
  return command;
}

}  // namespace

void add_stats_commands(CLI::App& app, Commands& commands) {
  const auto request = std::make_shared<StatsRequest>();
  CLI::App* parser = add_stats(app, *request);
  const auto format = add_format(*parser);
  commands.push_back({parser, [=] { return stats(*request, *format); }});
}

}  // namespace verbshim::tools
